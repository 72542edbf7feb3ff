"""The example of a user's own Flax model. test_ray_jobs.py also trains and exports it."""

import pytest
from safetensors.numpy import load_file

import shoal
from support.jobs import ROOT, save, toy_job
from support.processes import shoal_command

EXAMPLE = ROOT / "examples/spirals.yaml"
pytestmark = pytest.mark.extended


def test_the_example_trains_the_same_after_a_resume_and_a_resize(tmp_path, cluster):
    odd = ["data.batch_size=7", "data.microbatch_size=2"]
    assert "passes" in shoal_command("check", EXAMPLE, *odd, cwd=tmp_path, env=cluster.env).stdout


def test_a_trainer_with_hidden_state_does_not(tmp_path, cluster):
    job = toy_job(tmp_path, trainer="support.trainers:Forgetful")
    done = shoal_command("check", save(job), env=cluster.env, check=False)
    assert (done.returncode, "after a resume, loss at step 3" in done.stderr) == (1, True)


def test_a_linen_module_learns_and_a_bare_array_stays(tmp_path, cluster):
    changes = ["trainer=support.bridged:Bridged", "stages.0.steps=60", "run_dir=run"]
    shoal_command("run", EXAMPLE, *changes, cwd=tmp_path, env=cluster.env)
    rows = shoal.Run(tmp_path / "run").metrics()
    assert rows[-1]["eval/loss"] < rows[0]["loss"] / 10
    shoal_command("export", "run", "out", cwd=tmp_path, env=cluster.env)
    assert load_file(tmp_path / "out/model.safetensors")["scale"].tolist() == [1, 0.5]
