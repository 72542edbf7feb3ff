"""Faults in and around saving and restoring."""

import os
import signal
from pathlib import Path

import numpy as np
import orbax.checkpoint as ocp
import pytest

from shoal.checkpoint import commits
from support.gates import await_hold, gate, hold, kill_at
from support.jobs import save, toy_job
from support.mlflow_store import Tracked
from support.processes import (
    Running,
    metrics_of,
    printed_metrics,
    shoal_command,
    snapshot,
    training_values,
)
from support.ray_nodes import RayCluster

pytestmark = pytest.mark.long


def sound_checkpoints(job):
    folder = Path(job.run_dir, "checkpoints")
    return [s for s in commits.committed_steps(folder) if not commits.find_damage(folder / str(s))]


def weights_file(job, step):
    files = Path(job.run_dir).glob(f"checkpoints/{step}/model/ocdbt.process_*/d/*")
    return max(files, key=lambda file: file.stat().st_size)


def flip_a_bit(file):
    content = file.read_bytes()
    file.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))


@pytest.mark.promise(2)
def test_torn_and_damaged_checkpoints_are_skipped_and_never_replaced_by_step_0(
    tmp_path, cluster, toy_reference
):
    job = toy_job(tmp_path, cluster={"slices": 2}, checkpoint={"every_steps": 3, "keep": 4})
    hold(job, "save-6", "checksums-9", 14)
    with Running(job, env=cluster.env) as running:
        # The loop does not wait for a save in the background, until the next is due.
        running.until(lambda now: now["step"] == 9)
        kill_at(running, job, "save-6", rank=1, committed=3)
        running.until(lambda now: now["step"] == 12)
        kill_at(running, job, "checksums-9", rank=0, committed=6)

        running.until(lambda now: now["committed_step"] == 12)
        flip_a_bit(weights_file(job, 12))
        os.truncate(weights_file(job, 9), 10)
        weights_file(job, 6).unlink()
        kill_at(running, job, 14, rank=0, committed=12)
        incidents = running.ends_with(0)["incidents"]
    assert [incident["steps_lost"] for incident in incidents] == [9 - 3, 12 - 6, 13 - 3]
    assert [running.output.count(f"the damaged checkpoint {n}:") for n in (12, 9, 6)] == [1, 1, 1]
    assert training_values(metrics_of(job)) == toy_reference
    assert sound_checkpoints(job) == [12, 15, 18, 20]
    folders = Path(job.run_dir, "checkpoints").iterdir()
    assert {folder.name for folder in folders} == {"12", "15", "18", "20"}

    for step in sound_checkpoints(job):
        flip_a_bit(weights_file(job, step))
    before = snapshot(job.run_dir)
    refused = shoal_command("run", save(job), env=cluster.env, check=False)
    assert (refused.returncode, "every checkpoint" in refused.stderr) == (1, True)
    assert snapshot(job.run_dir) == before


@pytest.mark.extended
@pytest.mark.promise(1)
def test_kills_around_stage_changes_and_evaluations_change_nothing(tmp_path, cluster, mlflow):
    def staged(folder, **more):
        stages = [{"name": name, "steps": 8} for name in "ab"]
        optimizer = {"schedule": "cosine", "warmup_steps": 3}
        data, saves = {"eval": 0.1, "eval_every_steps": 4}, {"every_steps": 2}
        return toy_job(
            folder, stages=stages, optimizer=optimizer, data=data, checkpoint=saves, **more
        )

    reference = staged(tmp_path / "reference")
    job = staged(tmp_path / "disturbed", tracking={"uri": mlflow})
    shoal_command("run", save(reference), env=cluster.env)
    kills = [(3, 2), ("evaluate", 2), ("checksums-4", 2), (8, 6), (9, 8), (10, 8), (14, 12)]
    hold(job, *(point for point, _ in kills))
    with Running(job, env=cluster.env) as running:
        for point, committed in kills:
            kill_at(running, job, point, rank=0, committed=committed)
        assert len(running.ends_with(0)["incidents"]) == len(kills)

    rows = training_values(metrics_of(job))
    assert rows == training_values(metrics_of(reference))  # with `lr` and `eval/loss`
    tracked = Tracked(job, mlflow)
    assert tracked.points("lr") == [(row["step"], row["lr"]) for row in rows]
    assert tracked.steps("eval/loss") == [4, 8, 12, 16]
    assert [tracked.steps("eval/loss", stage) for stage in "ab"] == [[4, 8], [12, 16]]
    assert {run.info.status for run in tracked.stages.values()} == {"FINISHED"}


@pytest.mark.extended
def test_a_run_goes_on_in_a_new_and_smaller_cluster(
    tmp_path, cluster, tracking_server, toy_reference
):
    job = toy_job(tmp_path, cluster={"slices": 2}, tracking={"uri": tracking_server})
    hold(job, 15)
    with (
        RayCluster(cpus=2) as doomed,
        Running(job, env=doomed.env) as running,
    ):
        running.until(lambda now: now["committed_step"] == 10)
        await_hold(running, job, 15)
        running.process.send_signal(signal.SIGSTOP)
        running.until(lambda _: Tracked.steps_so_far(job, tracking_server) == 14)
    first = Tracked(job, tracking_server)

    gate(job, "hold", 15).unlink()
    output = shoal_command("run", save(job), "cluster.slices=1", env=cluster.env).stdout
    assert ("Resuming after step 10" in output, "MLflow at" in output) == (True, True)
    assert "cannot write" not in output
    losses = [row["loss"] for row in toy_reference]
    assert [row["loss"] for row in metrics_of(job)] == pytest.approx(losses, rel=1e-4)
    tracked = Tracked(job, tracking_server)
    assert tracked.parent.info.run_id == first.parent.info.run_id
    assert tracked.stages["only"].info.run_id == first.stages["only"].info.run_id
    assert tracked.steps("loss") == tracked.steps("loss", "only") == list(range(1, 21))
    assert tracked.parent.info.status == "FINISHED"


def test_bad_steps_are_skipped_until_there_are_too_many_and_never_saved(tmp_path, cluster):
    def saved_values(job):
        for step in sound_checkpoints(job):
            folder = Path(job.run_dir, "checkpoints", str(step))
            yield ocp.StandardCheckpointer().restore(folder / "model")["weight"]
            yield from ocp.StandardCheckpointer().restore(folder / "carry")["adam"]["nu"].values()

    job = toy_job(tmp_path, checkpoint={"every_steps": 2, "keep": 9})
    for step in (4, *range(7, 20)):
        gate(job, "poison", step).touch()
    with Running(job, env=cluster.env) as running:
        status = running.ends_with(1)
    assert "step 4 was not finite, so its update was skipped" in running.output
    assert "5 steps in a row, up to 11, were not finite" in status["detail"]
    assert [row["step"] for row in printed_metrics(job) if row.get("skipped")] == [4, *range(7, 12)]
    assert {2, 4, 6, 8} <= set(sound_checkpoints(job))
    assert all(np.isfinite(values).all() for values in saved_values(job))


def test_weights_that_a_finite_gradient_makes_infinite_are_never_saved(tmp_path, cluster):
    stages = [{"name": "a", "steps": 2}, {"name": "b", "steps": 5, "optimizer": {"lr": 3e38}}]
    job = toy_job(tmp_path, stages=stages, optimizer={"weight_decay": 100})
    with Running(job, env=cluster.env) as running:
        status = running.ends_with(1)
    assert "the state after step 5 is not finite" in status["detail"]
    assert sound_checkpoints(job) == [2]
