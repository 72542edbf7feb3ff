"""With JAX's stock CPU collectives, a step aborts and some sums are wrong. With ours, never."""

import json
import subprocess
import sys

import pytest

from support.jobs import CONFORMANCE

FIRST_STEP = json.loads((CONFORMANCE / "qwen3-moe-options/expected.json").read_text())["steps"][0]
RIGHT = {"step": [pytest.approx(FIRST_STEP["grad_norm"], rel=1e-3)], "reduce_scatter": [3]}


def results_of(case, folder, collectives):
    """The distinct results of many repetitions."""
    command = [sys.executable, "-m", "support.over_gloo", case, folder, collectives]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, check=False)
    if done.returncode and "gloo" in done.stderr.replace("over_gloo", "").lower():
        return f"aborted: {done.stderr[-2000:]}"
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1].replace("nan", "NaN"))


@pytest.mark.long
@pytest.mark.parametrize("case", RIGHT)
def test_our_collectives_give_the_right_result_every_time(tmp_path, case):
    assert results_of(case, tmp_path, "ours") == RIGHT[case]


@pytest.mark.extended
@pytest.mark.parametrize("case", RIGHT)
def test_the_stock_collectives_still_need_the_workaround(tmp_path, case):
    assert any(results_of(case, tmp_path, "stock") != RIGHT[case] for _ in range(5))
