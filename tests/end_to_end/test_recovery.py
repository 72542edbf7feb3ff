"""Killed workers, and what the run has trained once it has recovered."""

import json
import shutil
from pathlib import Path

import pytest

from support.gates import hold, kill_at
from support.jobs import DENSE, WARMUP, moe_job, toy_job
from support.mlflow_store import Tracked
from support.processes import (
    NO_TRACKING,
    Running,
    at_default_optimisation,
    metrics_of,
    printed_metrics,
    shoal_command,
    training_values,
)
from support.tiers import extended, long


def staged_moe(folder, steps=6, **changes):
    stages = [
        {"name": "dense", "steps": 6, "objective": DENSE},
        {"name": "warm-up", "steps": 6, **WARMUP},
        {"name": "sparse", "steps": steps, "mesh": {"expert": 1}},
    ]
    settings = {
        "trainer": "support.gated_moe:GatedMoe",
        "data": {
            "train": "sample:python-stdlib",
            "eval": 0.1,
            "eval_every_steps": 4,
            "eval_batches": 1,
        },
        "optimizer": {"schedule": "cosine", "warmup_steps": 2, "decay_steps": 9},
        "cluster": {"slices": 2, "devices_per_host": 2},
        "mesh": {"expert": 2, "across_slices": "fsdp"},
        "checkpoint": {"every_steps": 3},
        "stages": stages,
    }
    return moe_job(folder, **settings | changes)


@pytest.mark.promise(1)
def test_a_killed_worker_changes_no_loss(tmp_path, cluster, mlflow, toy_reference):
    job = toy_job(tmp_path, cluster={"slices": 2}, tracking={"uri": mlflow})
    hold(job, 13)
    with Running(job, env=cluster.env) as running:
        kill_at(running, job, 13, rank=0, committed=10)
        running.ends_with(0)
    assert training_values(printed_metrics(job)) == toy_reference
    tracked = Tracked(job, mlflow)
    assert tracked.points("loss") == [(row["step"], row["loss"]) for row in toy_reference]

    status = json.loads(shoal_command("status", job.run_dir, "--json").stdout)
    assert (status["state"], status["step"], status["committed_step"]) == ("finished", 20, 20)
    [incident] = status["incidents"]
    assert (incident["step"], incident["steps_lost"]) == (12, 2)
    assert incident["downtime_s"] > 0 < status["goodput"] < 1
    assert sum(incident["phases_s"].values()) == pytest.approx(incident["downtime_s"], abs=0.01)
    assert status["replays"] == {"compared": 2, "differences": []}
    assert tracked.parent.data.tags["shoal.incident.1"] == f"preemption: {incident['cause']}"
    assert tracked.points("incident/steps_lost") == [(1, 2)]
    assert tracked.points("incident/phase/restore_s") == [(1, incident["phases_s"]["restore"])]
    assert tracked.steps("goodput") == [5, 10, 15, 20]
    assert "rank 0 was killed by SIGKILL" in shoal_command("status", job.run_dir).stdout
    assert {path.name for path in Path(job.run_dir, "checkpoints").iterdir()} == {"10", "15", "20"}


@pytest.fixture(scope="module")
def fully_optimised(tmp_path_factory):
    return at_default_optimisation(tmp_path_factory.mktemp("cache")) | NO_TRACKING


@pytest.fixture(scope="module")
def moe_reference(tmp_path_factory, fully_optimised):
    job = staged_moe(tmp_path_factory.mktemp("reference"))
    with Running(job, env=fully_optimised) as running:
        running.ends_with(0)
    return job


@pytest.mark.promise(1)
@pytest.mark.parametrize("source", [long("memory"), extended("storage")])
def test_kills_in_every_stage_of_the_moe_leave_its_losses_bit_identical(
    tmp_path, fully_optimised, mlflow, moe_reference, source
):
    saves, snapshots = (1000, 1) if source == "memory" else (3, None)
    checkpoint = {"every_steps": saves, "snapshot_every_steps": snapshots}
    job = staged_moe(tmp_path, tracking={"uri": mlflow}, checkpoint=checkpoint)
    # Before any checkpoint, inside a stage, just after a stage change, and after an evaluation.
    kills = [(3, 0, 0), (6, 1, 3), (9, 0, 6), (12, 1, 9), (14, 1, 12), (18, 0, 15)]
    hold(job, *(step for step, _, _ in kills))
    with Running(job, env=fully_optimised) as running:
        for step, rank, committed in kills:
            if source == "memory":  # only the stages' ends are saved, and none can be read
                committed -= committed % 6
                running.until(lambda now, step=committed: now["committed_step"] == step)
                for file in Path(job.run_dir).glob("checkpoints/*/*/ocdbt.process_*/d/*"):
                    file.unlink()
            kill_at(running, job, step, rank, committed)
        incidents = running.ends_with(0)["incidents"]
    assert [incident["restored_from"] for incident in incidents][1:] == [source] * (len(kills) - 1)
    assert source == "storage" or all(incident["steps_lost"] <= 1 for incident in incidents)

    rows = training_values(metrics_of(job))
    assert rows == training_values(metrics_of(moe_reference))
    tracked = Tracked(job, mlflow)
    assert tracked.points("loss") == [(row["step"], row["loss"]) for row in rows]
    assert [step for step, _ in tracked.points("indexer/recall")] == [4, 6, 8, 12, 16, 18]
    assert [step for step, _ in tracked.points("loss", "warm-up")] == list(range(7, 13))


@pytest.mark.extended
@pytest.mark.promise(1)
def test_the_moes_first_step_on_half_the_hosts_agrees_to_rounding(tmp_path, cluster, moe_reference):
    smaller = {"slices": 1, "devices_per_host": 2}
    job = staged_moe(
        tmp_path, cluster=smaller, start_from={"run": moe_reference.run_dir, "step": 15}
    )
    with Running(job, env=cluster.env) as running:
        running.ends_with(0)
    found, wanted = (training_values(metrics_of(each))[-3] for each in (job, moe_reference))
    assert (found["step"], found.pop("stage"), wanted["devices"]) == (16, wanted.pop("stage"), 4)
    assert found == pytest.approx(wanted | {"devices": 2}, rel=1e-4)


@pytest.mark.extended
def test_the_moe_stops_on_two_hosts_and_resumes_on_one(tmp_path, cluster, mlflow):
    def sparse_only(folder, steps, slices):
        stages, size = (
            [{"name": "sparse", "steps": steps}],
            {"slices": slices, "devices_per_host": 2},
        )
        return staged_moe(
            folder,
            stages=stages,
            cluster=size,
            optimizer={},
            checkpoint={},
            tracking={"uri": mlflow},
        )

    job = sparse_only(tmp_path / "two", 100_000, slices=2)
    with Running(job, env=cluster.env) as running:
        running.until(lambda now: now["step"] >= 3)
        shoal_command("stop", job.run_dir)
        stopped = running.ends_with(75)
    step = stopped["committed_step"]
    assert (stopped["state"], stopped["step"], stopped["incidents"]) == ("stopped", step, [])

    shutil.copytree(tmp_path / "two", tmp_path / "one")
    following = []
    for folder, slices in (("two", 2), ("one", 1)):
        job = sparse_only(tmp_path / folder, step + 1, slices)
        with Running(job, env=cluster.env) as running:
            running.ends_with(0)
        following.append(training_values(metrics_of(job))[step])
        assert following[-1].pop("devices") == 2 * slices
        assert following[-1].pop("stage") == "sparse"
    assert following[1] == pytest.approx(following[0], rel=1e-4)
    assert Tracked(job, mlflow).steps("loss") == list(range(1, step + 2))
