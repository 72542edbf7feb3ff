"""A new run that starts from an earlier checkpoint of another."""

import shutil

import pytest

import shoal
from support.jobs import save, toy_job
from support.mlflow_store import Tracked
from support.processes import metrics_of, shoal_command, snapshot, training_values


@pytest.mark.long
def test_a_rollback_starts_from_a_kept_step_and_skips_batches(tmp_path, cluster, mlflow):
    old = toy_job(tmp_path / "old", checkpoint={"every_steps": 4, "keep": 1, "keep_every": 7})
    shoal_command("run", save(old), env=cluster.env)
    assert "Checkpoints: 7, 14, 20" in shoal_command("status", old.run_dir).stdout
    before, rows = snapshot(old.run_dir), training_values(metrics_of(old))

    new = toy_job(tmp_path / "new")
    rollback = [f"start_from.run={old.run_dir}", "start_from.step=7", "skip_batches=[12,15]"]

    def refusal(*changes):
        with pytest.raises(shoal.JobError) as caught:
            shoal.run(shoal.load_job(save(new), [*rollback, *changes]))
        return str(caught.value)

    assert "holds no Shoal run" in refusal(f"start_from.run={tmp_path}")
    assert "this job's own run_dir" in refusal(f"run_dir={old.run_dir}")
    assert "seed was 0 and is now 1" in refusal("seed=1")
    assert "it has the steps 7, 14, 20" in refusal("start_from.step=8")
    assert "skip_batches (up to step 14) was [] and is now [[12, 15]]" in refusal(
        "start_from.step=14"
    )
    shoal_command("run", save(new), *rollback, env=cluster.env)
    again = training_values(metrics_of(new))
    assert [row["step"] for row in again] == list(range(8, 21))
    assert again[:4] == rows[7:11]
    assert again[4]["loss"] != rows[11]["loss"]
    assert 0 < shoal.Run(new.run_dir).status()["goodput"] < 1
    assert snapshot(old.run_dir) == before
    assert "remove start_from to resume" in refusal("start_from.step=14")

    shutil.rmtree(old.run_dir)
    shoal_command(
        "run", save(new), *rollback, "stages.0.steps=22", f"tracking.uri={mlflow}", env=cluster.env
    )
    tracked = Tracked(new, mlflow)
    assert tracked.steps("loss") == list(range(8, 23))
    assert tracked.parent.data.params["start_from.step"] == "7"
