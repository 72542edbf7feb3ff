"""With JAX's stock CPU collectives, the step aborts and some of the sums are wrong."""

import json
import subprocess
import sys

import pytest

from support.jobs import CONFORMANCE


def results_of(case, folder):
    command = [sys.executable, "-m", "support.over_gloo", case, folder]
    return json.loads(subprocess.check_output(command, text=True, timeout=300).splitlines()[-1])


@pytest.mark.long
def test_a_loaded_step_gives_one_gradient_every_time(tmp_path):
    first = json.loads((CONFORMANCE / "qwen3-moe-options/expected.json").read_text())["steps"][0]
    assert results_of("step", tmp_path) == [pytest.approx(first["grad_norm"], rel=1e-3)]


@pytest.mark.long
def test_a_large_reduce_scatter_gives_the_sum_every_time(tmp_path):
    assert results_of("sum_scatter", tmp_path) == [3]
