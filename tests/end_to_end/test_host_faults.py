"""Workers that hang, fail or get notice, and coordinators that die or pause."""

import os
import re
import signal
import time
from pathlib import Path

import psutil
import pytest

from shoal.rundir.lease import EXPIRE_S
from support.gates import await_hold, gate, hold, kill_at
from support.jobs import ENDLESS, save, toy_job
from support.mlflow_store import Tracked
from support.processes import (
    Running,
    alive,
    metrics_of,
    shoal_command,
    snapshot,
    training_values,
    until,
)
from support.tiers import extended

pytestmark = pytest.mark.long
HANG_S = 8


def causes(status):
    return [incident["cause"] for incident in status["incidents"]]


def processes_of_hosts(status):
    """Each worker, its fork server and its actor."""
    workers = [psutil.Process(host["pid"]) for host in status["hosts"]]
    return [process for worker in workers for process in (worker, *worker.parents()[:2])]


@pytest.mark.promise(1)
@pytest.mark.promise(9)
def test_the_watchdog_names_the_rank_and_phase_that_hang_and_spares_slow_work(
    tmp_path, cluster, toy_reference
):
    def outlast_the_timeout(point):
        await_hold(running, job, point)
        deadline = time.monotonic() + HANG_S + 2
        running.until(lambda _: time.monotonic() > deadline)
        gate(job, "spin", point).unlink()

    job = toy_job(tmp_path, cluster={"slices": 2, "hang_timeout_s": HANG_S})
    hold(job, 8, "restore-5", 13)
    gate(job, "spin", "compile").touch(), gate(job, "spin", "checksums-20").touch()
    with Running(job, env=cluster.env) as running:
        outlast_the_timeout("compile")
        for count, point in enumerate((8, "restore-5"), 1):
            running.until(lambda now, count=count: len(now["incidents"]) == count)
            gate(job, "hold", point).unlink()
        os.kill(await_hold(running, job, 13)["hosts"][0]["pid"], signal.SIGSTOP)
        gate(job, "hold", 13).unlink()
        outlast_the_timeout("checksums-20")
        status = running.ends_with(0)
    hung = [(1, "step"), (1, "restore"), (0, "step")]
    assert causes(status) == [f"rank {rank} hung in {at} for {HANG_S} s" for rank, at in hung]
    assert status["committed_step"] == 20
    assert training_values(metrics_of(job)) == toy_reference


@pytest.mark.extended
def test_notice_to_either_worker_loses_no_step_and_uses_no_budget(tmp_path, cluster):
    budgets = {"slices": 2, "max_failures": 0, "max_preemptions": 0}
    job = toy_job(tmp_path, stages=ENDLESS, cluster=budgets, checkpoint={"every_steps": 10**6})
    with Running(job, env=cluster.env) as running:
        for rank in (0, 1):
            hosts = running.until(
                lambda now, count=rank: now["state"] == "running" and len(now["incidents"]) == count
            )["hosts"]
            worker = psutil.Process(hosts[rank]["pid"])
            worker.parent().terminate(), worker.terminate()  # a scheduler signals every process
        running.until(lambda now: now["state"] == "running" and len(now["incidents"]) == 2)
        shoal_command("stop", job.run_dir)
        status = running.ends_with(75)
    assert causes(status) == [f"the worker of rank {n} got notice of preemption" for n in (0, 1)]
    assert [(i["category"], i["steps_lost"]) for i in status["incidents"]] == [
        ("preemption", 0)
    ] * 2
    assert status["checkpoints"] == [*(i["step"] for i in status["incidents"]), status["step"]]
    assert status["replays"]["compared"] == 0


@pytest.mark.promise(3)
def test_a_killed_coordinator_is_replaced_at_once_and_a_paused_one_once_its_lease_expires(
    tmp_path, cluster, toy_reference
):
    job = toy_job(tmp_path, cluster={"slices": {"min": 2, "max": 3}})  # one request stays pending
    hold(job, 9, 13)
    with Running(job, env=cluster.env) as killed:
        killed.until(lambda now: now["committed_step"] == 5)
        left = processes_of_hosts(await_hold(killed, job, 9))
        killed.process.kill()
        assert killed.ends_with(-signal.SIGKILL)["state"] == "stopped"
    until(lambda: not any(map(alive, left)))
    cluster.until("{x['state'] for x in ray.util.placement_group_table().values()} == {'REMOVED'}")

    gate(job, "hold", 9).unlink()
    with Running(job, env=cluster.env) as paused:
        paused.until(lambda now: now["committed_step"] == 10)
        old = processes_of_hosts(status := await_hold(paused, job, 13))
        [incident] = status["incidents"]
        assert (incident["cause"], incident["steps_lost"]) == ("the coordinator died", 3)
        assert status["replays"] == {"compared": 3, "differences": []}
        refused = shoal_command("run", save(job), env=cluster.env, check=False)
        assert (refused.returncode, "has a live coordinator" in refused.stderr) == (2, True)

        paused.process.send_signal(signal.SIGSTOP)
        until(lambda: psutil.Process(paused.process.pid).status() == psutil.STATUS_STOPPED)
        gate(job, "hold", 13).unlink()  # its workers go on, and save what nobody commits
        os.utime(Path(job.run_dir, "lease/000002.json"), (time.time() - EXPIRE_S - 1,) * 2)
        shoal_command("run", save(job), env=cluster.env)  # it needs the paused one's two CPUs
        assert not any(map(alive, old))

        before = snapshot(job.run_dir, but="logs")
        paused.process.send_signal(signal.SIGCONT)
        assert paused.ends_with(1)["state"] == "finished"
    assert "another coordinator took over" in paused.output
    assert snapshot(job.run_dir, but="logs") == before
    assert training_values(metrics_of(job)) == toy_reference


@pytest.mark.parametrize(
    ("action", "point", "error", "tries"),
    [
        ("raise", 8, "in obey: RuntimeError: told to fail", 3),
        extended("exhaust", 8, "RESOURCE_EXHAUSTED", 1),
        extended("raise", "compile", "in obey: RuntimeError: told to fail", 1),
    ],
)
def test_an_error_that_would_keep_coming_back_ends_the_run(
    tmp_path, cluster, mlflow, action, point, error, tries
):
    job = toy_job(tmp_path, cluster={"slices": 2 if tries > 1 else 1}, tracking={"uri": mlflow})
    gate(job, action, point).touch()
    with Running(job, env=cluster.env) as running:
        status = running.ends_with(1)
    assert (status["state"], len(status["incidents"])) == ("failed", tries)
    assert error in running.output.rpartition("\nerror: ")[2]
    assert Tracked(job, mlflow).parent.info.status == "FAILED"
    assert ("model/weight" in status["detail"]) == (action == "exhaust")  # the memory's breakdown


@pytest.mark.extended
def test_under_auto_a_run_that_is_out_of_memory_retries_in_the_next_memory_mode(
    tmp_path, cluster, mlflow, toy_reference
):
    memory = {"mode": "auto", "profile": True}
    job = toy_job(
        tmp_path, cluster={"slices": 2, "max_failures": 0}, memory=memory, tracking={"uri": mlflow}
    )
    gate(job, "exhaust", "8-minimal").touch()
    with Running(job, env=cluster.env) as running:
        status = running.ends_with(0)
    [incident] = status["incidents"]
    assert "RESOURCE_EXHAUSTED" in incident["cause"]
    assert re.findall(r"Memory, (\w+)", running.output) == ["minimal", "maximum"]
    assert "Largest results inside the compiled step" in running.output
    rows = metrics_of(job)
    assert [row["loss"] for row in rows] == pytest.approx([row["loss"] for row in toy_reference])
    memory = Tracked(job, mlflow).stages["only"].data.metrics
    assert memory["memory/host_1/active_bytes"] >= memory["memory/planned_state_bytes"] > 0


@pytest.mark.extended
def test_a_step_that_comes_out_differently_the_second_time_is_reported(tmp_path, cluster, mlflow):
    job = toy_job(tmp_path, tracking={"uri": mlflow})
    hold(job, 15), gate(job, "nudge", 13).touch()
    with Running(job, env=cluster.env) as running:
        await_hold(running, job, 15), gate(job, "nudge", 13).unlink()
        kill_at(running, job, 15, rank=0, committed=10)
        replays = running.ends_with(0)["replays"]
    [difference] = replays["differences"]
    assert (replays["compared"], difference["step"]) == (3, 13)
    assert float(difference["again"]) == metrics_of(job)[12]["loss"]
    tag = Tracked(job, mlflow).parent.data.tags["shoal.replay_difference.1"]
    assert "faulty hardware" in tag
    assert running.output.count(tag) == shoal_command("status", job.run_dir).stdout.count(tag) == 1
