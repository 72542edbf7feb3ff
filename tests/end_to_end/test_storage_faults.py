"""Storage that fails for a while. test_buckets.py has a bucket's outage."""

import os
import signal
import time
from pathlib import Path

import pytest

from shoal.checkpoint import commits
from support.gates import await_hold, gate, hold
from support.jobs import toy_job
from support.processes import Running, metrics_of, shoal_command, training_values, until
from support.small_disk import full, small_disk
from support.tiers import extended

pytestmark = pytest.mark.long
NO_BUDGET = {"slices": 2, "max_failures": 0}


def sound_checkpoints(job):
    folder = Path(job.run_dir, "checkpoints")
    return [s for s in commits.committed_steps(folder) if not commits.find_damage(folder / str(s))]


@pytest.fixture
def disk(tmp_path):
    with small_disk(tmp_path / "run") as mounted:
        yield mounted


@pytest.mark.promise(2)
@pytest.mark.promise(9)
@pytest.mark.parametrize("snapshots", [1, extended(None)])
def test_a_save_that_fails_is_reported_and_made_again(tmp_path, cluster, toy_reference, snapshots):
    job = toy_job(
        tmp_path, cluster=NO_BUDGET, checkpoint={"keep": 1, "snapshot_every_steps": snapshots}
    )
    hold(job, 19)
    with Running(job, env=cluster.env) as running:
        running.until(lambda now: now["committed_step"] == 15)
        await_hold(running, job, 19)
        gate(job, "fill", 20).touch(), gate(job, "hold", 19).unlink()
        failing = running.until(lambda now: now["incidents"])
        assert (failing["state"] != "finished", sound_checkpoints(job)) == (True, [15])
        gate(job, "fill", 20).unlink()
        incident, *_ = running.ends_with(0)["incidents"]
    assert (incident["category"], incident["steps_lost"]) == ("storage", 0 if snapshots else 5)
    assert "saving step 20" in incident["cause"]
    assert "File too large" in incident["cause"]
    assert sound_checkpoints(job) == [20]
    assert training_values(metrics_of(job)) == toy_reference


@pytest.mark.promise(9)
def test_a_disk_that_is_full_for_ten_seconds_costs_only_time_even_with_a_kill(
    tmp_path, cluster, toy_reference, disk
):
    job = toy_job(tmp_path, cluster=NO_BUDGET, checkpoint={"snapshot_every_steps": "auto"})
    hold(job, 7, 8)
    with Running(job, env=cluster.env) as running:
        running.until(lambda now: now["committed_step"] == 5)
        hosts = await_hold(running, job, 7)["hosts"]
        with full(disk):
            deadline = time.monotonic() + 10
            gate(job, "hold", 7).unlink()
            until(lambda: "storage fails (No space left on device)" in running.output)
            os.kill(hosts[0]["pid"], signal.SIGKILL)
            gate(job, "hold", 8).unlink()
            until(lambda: "Downtime" in running.output and time.monotonic() > deadline)
            assert sound_checkpoints(job) == [5]
        status = running.ends_with(0)
    assert "storage works again" in running.output
    assert (status["incidents"][0]["category"], status["cordoned"]) == ("preemption", [])
    assert sound_checkpoints(job) == [10, 15, 20]
    assert training_values(metrics_of(job)) == toy_reference


@pytest.mark.extended
def test_a_run_stops_on_a_full_disk_and_resumes_from_its_last_checkpoint(
    tmp_path, cluster, toy_reference, disk
):
    job = toy_job(tmp_path, cluster=NO_BUDGET)
    hold(job, 7)
    with Running(job, env=cluster.env) as running:
        running.until(lambda now: now["committed_step"] == 5)
        await_hold(running, job, 7)
        with full(disk):
            gate(job, "hold", 7).unlink()
            shoal_command("stop", job.run_dir)
            running.ends_with(75)
    assert "stopped while the storage fails (No space left on device)" in running.output
    gate(job, "hold", 7).unlink(missing_ok=True)
    with Running(job, env=cluster.env) as running:
        running.ends_with(0)
    assert training_values(metrics_of(job)) == toy_reference
