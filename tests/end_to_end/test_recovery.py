import itertools
import json
import os
import shutil
import signal
from pathlib import Path

import pytest

from support.jobs import DENSE, WARMUP, moe_job, toy_job
from support.mlflow_store import Tracked
from support.processes import (
    RayCluster,
    Running,
    end_family,
    metrics_of,
    runs_on,
    shoal_command,
    training_values,
    until,
)
from support.trainers import gate


def hold(job, *steps):
    for step in steps:
        gate(job, "hold", step).touch()


def await_hold(running, job, step):
    """The status once a worker waits at the step's gate, with the steps before it reported."""
    return running.until(lambda now: gate(job, "held", step).exists() and now["step"] == step - 1)


def kill_at(running, job, step, rank, committed):
    running.until(lambda now: now["committed_step"] == committed)
    os.kill(await_hold(running, job, step)["hosts"][rank]["pid"], signal.SIGKILL)
    running.until(lambda now: any(incident["step"] == step - 1 for incident in now["incidents"]))
    gate(job, "hold", step).unlink()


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


def test_a_killed_worker_changes_no_loss(tmp_path, cluster, toy_reference):
    job = toy_job(tmp_path, cluster={"slices": 2})
    hold(job, 13)
    with Running(job, env=cluster.env) as running:
        kill_at(running, job, 13, rank=0, committed=10)
        running.ends_with(0)
    assert training_values(metrics_of(job)) == toy_reference
    assert Tracked(job).points("loss") == [(row["step"], row["loss"]) for row in toy_reference]

    status = json.loads(shoal_command("status", job.run_dir, "--json").stdout)
    assert (status["state"], status["step"], status["committed_step"]) == ("finished", 20, 20)
    [incident] = status["incidents"]
    assert (incident["step"], incident["steps_lost"]) == (12, 2)
    assert incident["downtime_s"] > 0 < status["goodput"] < 1
    assert "rank 0 was killed by SIGKILL" in shoal_command("status", job.run_dir).stdout
    assert {path.name for path in Path(job.run_dir, "checkpoints").iterdir()} == {"10", "15", "20"}


@pytest.mark.long
def test_kills_in_every_stage_of_the_moe_leave_its_losses_bit_identical(tmp_path, cluster):
    reference, job = staged_moe(tmp_path / "reference"), staged_moe(tmp_path / "disturbed")
    with Running(reference, env=cluster.env) as running:
        running.ends_with(0)
    # Before any checkpoint, inside a stage, just after a stage change, and after an evaluation.
    kills = [(3, 0, 0), (6, 1, 3), (9, 0, 6), (12, 1, 9), (14, 1, 12), (18, 0, 15)]
    hold(job, *(step for step, _, _ in kills))
    with Running(job, env=cluster.env) as running:
        for step, rank, committed in kills:
            kill_at(running, job, step, rank, committed)
        assert len(running.ends_with(0)["incidents"]) == len(kills)

    rows = training_values(metrics_of(job))
    assert rows == training_values(metrics_of(reference))
    tracked = Tracked(job)
    assert tracked.points("loss") == [(row["step"], row["loss"]) for row in rows]
    assert [step for step, _ in tracked.points("indexer/recall")] == [4, 6, 8, 12, 16, 18]
    assert [step for step, _ in tracked.points("loss", "warm-up")] == list(range(7, 13))


@pytest.mark.long
def test_the_moe_stops_on_two_hosts_and_resumes_on_one(tmp_path, cluster):
    def sparse_only(folder, steps, slices):
        stages, size = (
            [{"name": "sparse", "steps": steps}],
            {"slices": slices, "devices_per_host": 2},
        )
        return staged_moe(folder, stages=stages, cluster=size, optimizer={}, checkpoint={})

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
    assert [point[0] for point in Tracked(job).points("loss")] == list(range(1, step + 2))


@pytest.mark.long
def test_a_killed_coordinator_leaves_no_worker_and_is_replaced_at_once(
    tmp_path, cluster, toy_reference
):
    job = toy_job(tmp_path, cluster={"slices": 2})
    hold(job, 14)
    with Running(job, env=cluster.env) as running:
        running.until(lambda now: now["committed_step"] == 10)
        workers = [host["pid"] for host in await_hold(running, job, 14)["hosts"]]
        running.process.kill()
        assert running.ends_with(-signal.SIGKILL)["state"] == "stopped"
    until(lambda: not any(Path(f"/proc/{pid}/exe").exists() for pid in workers))

    gate(job, "hold", 14).unlink()
    with Running(job, "cluster.slices=1", env=cluster.env) as running:
        running.ends_with(0)
    losses = [row["loss"] for row in toy_reference]
    assert [row["loss"] for row in metrics_of(job)] == pytest.approx(losses, rel=1e-4)
    assert [step for step, _ in Tracked(job).points("loss")] == list(range(1, 21))


@pytest.mark.long
def test_a_run_shrinks_when_a_node_dies_and_grows_when_one_arrives(tmp_path):
    endless = [{"name": "only", "steps": 1_000_000}]
    job = toy_job(tmp_path, stages=endless, cluster={"slices": {"min": 1, "max": 2}})
    with RayCluster(cpus=1) as cluster:
        node = cluster.add_node()
        with Running(job, env=cluster.env) as running:
            running.until(lambda now: runs_on(2)(now) and now["committed_step"] > 0)
            end_family(node)
            running.until(runs_on(1))
            cluster.add_node()
            running.until(runs_on(2))
            running.run.stop()
            *_, loss, growth = running.ends_with(75)["incidents"]
    assert (loss["category"], growth["category"], growth["steps_lost"]) == (
        "preemption",
        "resize",
        0,
    )
    rows = metrics_of(job)
    assert [row["step"] for row in rows] == list(range(1, len(rows) + 1))
    assert [size for size, _ in itertools.groupby(row["devices"] for row in rows)][-3:] == [2, 1, 2]


@pytest.mark.long
def test_a_suspended_worker_is_named_and_replaced(tmp_path, cluster, toy_reference):
    job = toy_job(tmp_path, cluster={"slices": 2, "hang_timeout_s": 8})
    hold(job, 8)
    with Running(job, env=cluster.env) as running:
        os.kill(await_hold(running, job, 8)["hosts"][1]["pid"], signal.SIGSTOP)
        gate(job, "hold", 8).unlink()
        [incident] = running.ends_with(0)["incidents"]
    assert incident["cause"] == "rank 1 hung in step for 8 s"
    assert training_values(metrics_of(job)) == toy_reference


@pytest.mark.long
def test_an_error_that_keeps_coming_back_fails_the_run(tmp_path, cluster):
    job = toy_job(tmp_path, cluster={"max_failures": 1})
    gate(job, "poison", 3).touch()
    gate(job, "raise", 8).touch()
    with Running(job, env=cluster.env) as running:
        status = running.ends_with(1)
    assert (status["state"], len(status["incidents"])) == ("failed", 2)
    assert "error: rank 0 raised ZeroDivisionError: told to fail" in running.output
    assert "step 3 was not finite, so its update was skipped" in running.output
    assert [row["loss"] is None for row in metrics_of(job)[:4]] == [False, False, True, False]
    assert Tracked(job).parent.info.status == "FAILED"


@pytest.mark.long
def test_damaged_checkpoints_are_skipped_and_never_replaced_by_step_0(tmp_path, cluster):
    job = toy_job(tmp_path)

    def flip_a_bit(step):
        files = Path(job.run_dir).glob(f"checkpoints/{step}/model/ocdbt.process_0/d/*")
        victim = max(files, key=lambda file: file.stat().st_size)
        content = victim.read_bytes()
        victim.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))

    def snapshot():
        return {p: p.read_bytes() for p in Path(job.run_dir).rglob("*") if p.is_file()}

    hold(job, 13)
    with Running(job, env=cluster.env) as running:
        running.until(lambda now: now["committed_step"] == 10)
        flip_a_bit(10)
        kill_at(running, job, 13, rank=0, committed=10)
        assert running.ends_with(0)["incidents"][0]["steps_lost"] == 7
    assert "skipping the damaged checkpoint 10" in running.output

    for step in (10, 15, 20):
        flip_a_bit(step)
    before = snapshot()
    with Running(job, env=cluster.env) as running:
        running.ends_with(1)
    assert "every checkpoint" in running.output
    assert snapshot() == before
