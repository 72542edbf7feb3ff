import subprocess
import sys

import pytest

from support.jobs import ROOT

HEAVY = {"jax", "flax", "optax", "orbax", "ray", "mlflow", "grain", "numpy"}


def imported_by(*arguments):
    command = [sys.executable, "-X", "importtime", *arguments]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    return {line.rpartition("|")[2].strip().partition(".")[0] for line in report.splitlines()}


def test_the_source_roots_are_not_packages():
    """As a package, platform/ would shadow the standard library's and crash every Ray worker."""
    assert not list(ROOT.glob("*/__init__.py"))


@pytest.mark.parametrize(
    "arguments", [("-c", "import shoal; shoal.Run; shoal.Job"), ("-m", "shoal", "--help")]
)
def test_the_package_and_its_help_load_no_heavy_library(arguments):
    assert imported_by(*arguments) & (HEAVY | {"shoal"}) == {"shoal"}


def test_a_worker_needs_neither_ray_nor_mlflow():
    modules = "shoal.worker.loop, shoal.data.examples, shoal_trainers.lm.trainer"
    assert imported_by("-c", f"import {modules}") & {"ray", "mlflow", "jax"} == {"jax"}
