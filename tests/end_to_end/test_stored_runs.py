"""Runs stored in each released format must open whole, and train on as if never stopped."""

import json
import shutil

import pytest

import shoal
from support.jobs import ROOT
from support.processes import shoal_command

FORMATS = sorted((ROOT / "tests/stored").iterdir())


def losses(run_dir):
    return [row["loss"] for row in shoal.Run(run_dir).metrics()]


@pytest.mark.parametrize("stored", FORMATS, ids=lambda folder: folder.name)
def test_a_stored_run_opens(stored):
    status = shoal.Run(stored / "run").status()
    assert (status["state"], status["committed_step"]) == ("finished", 2)
    assert losses(stored / "run") == json.loads((stored / "losses.json").read_text())[:2]


@pytest.mark.long
@pytest.mark.parametrize("stored", FORMATS, ids=lambda folder: folder.name)
def test_a_stored_run_resumes(tmp_path, cluster, stored):
    run_dir = shutil.copytree(stored / "run", tmp_path / "run")
    longer = [f"run_dir={run_dir}", "stages.0.steps=4"]
    assert "Resuming" in shoal_command("run", stored / "job.yaml", *longer, env=cluster.env).stdout
    undisturbed = json.loads((stored / "losses.json").read_text())
    assert losses(run_dir) == pytest.approx(undisturbed, rel=1e-4)
