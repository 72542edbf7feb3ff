"""Recovery from the hosts' memory, with checkpoints too far apart to help."""

import os
import signal
from pathlib import Path

import psutil
import pytest

from support.gates import await_hold, gate, hold
from support.jobs import toy_job
from support.processes import Running, metrics_of, training_values
from support.snapshots import damage_snapshots, snapshot_buffers

pytestmark = pytest.mark.long
EACH_STEP = {"every_steps": 1000, "snapshot_every_steps": 1}
SHARDED = {"across_slices": "fsdp"}


def outcomes(status):
    return [(incident["restored_from"], incident["steps_lost"]) for incident in status["incidents"]]


def strike_at(running, job, step, strike):
    """Holds the run before a step, strikes its hosts, and lets the next generation go on."""
    before = await_hold(running, job, step)
    strike(before["hosts"])
    running.until(lambda now: len(now["incidents"]) > len(before["incidents"]))
    gate(job, "hold", step).unlink()


def signalling(rank, number):
    return lambda hosts: os.kill(hosts[rank]["pid"], number)


def actor_of(host):
    return psutil.Process(host["pid"]).parents()[1]


@pytest.mark.promise(1)
def test_a_killed_crashed_or_hung_worker_resumes_from_memory_and_damage_from_storage(
    tmp_path, cluster, toy_reference
):
    def damage_and_kill(*ranks):
        def strike(hosts):
            os.kill(hosts[0]["pid"], signal.SIGSTOP)
            for rank in ranks:
                damage_snapshots(actor_of(hosts[rank]))
            os.kill(hosts[0]["pid"], signal.SIGKILL)

        return strike

    checkpoint = EACH_STEP | {"every_steps": 10}
    job = toy_job(tmp_path, cluster={"slices": 2, "hang_timeout_s": 6}, checkpoint=checkpoint)
    hold(job, 3, 5, 7, "checksums-10", 13, 16)
    with Running(job, env=cluster.env) as running:
        strike_at(running, job, 3, signalling(0, signal.SIGKILL))
        strike_at(running, job, 5, signalling(1, signal.SIGSEGV))
        strike_at(running, job, 7, lambda _: None)
        strike_at(running, job, "checksums-10", signalling(0, signal.SIGKILL))
        strike_at(running, job, 13, damage_and_kill(1))
        actors = [actor_of(host) for host in await_hold(running, job, 16)["hosts"]]
        assert [len(snapshot_buffers(actor)) for actor in actors] == [2, 2]  # replicas need no copy
        strike_at(running, job, 16, damage_and_kill(0, 1))
        status = running.ends_with(0)
    *from_memory, from_storage = outcomes(status)
    assert [(source, lost <= 1) for source, lost in from_memory] == [("memory", True)] * 5
    assert from_storage == ("storage", 5)
    assert running.output.count("was damaged or gone, so another one served") == 1
    assert "is damaged (no host has a sound copy" in running.output
    assert status["checkpoints"] == [10, 20]
    assert training_values(metrics_of(job)) == toy_reference
    assert not any(map(snapshot_buffers, actors))


@pytest.mark.extended
@pytest.mark.promise(1)
@pytest.mark.parametrize("mesh", [SHARDED, {}], ids=["sharded", "replicas"])
def test_a_lost_node_costs_one_step_at_most_unless_its_buddy_goes_too(
    tmp_path, nodes, toy_reference, mesh
):
    def losing(*ranks):
        def strike(hosts):
            for rank in ranks:
                by_id[hosts[rank]["node_id"]].kill()

        return strike

    by_id = {node.id: node for node in [nodes.add_node() for _ in range(3)]}
    size = {"slices": {"min": 1, "max": 2}, "spare_slices": 1}
    job = toy_job(tmp_path, cluster=size, mesh=mesh, checkpoint=EACH_STEP | {"every_steps": 10})
    hold(job, 4, 8, 14)
    with Running(job, env=nodes.env) as running:
        running.until(lambda _: len(list(Path(job.run_dir).glob("logs/*imports.log"))) == 3)
        strike_at(running, job, 4, losing(0))
        assert len(await_hold(running, job, 8)["hosts"]) == 2  # the spare has stepped in
        strike_at(running, job, 8, losing(1))
        strike_at(running, job, 14, losing(0))
        nodes.add_node()
        status = running.ends_with(0)
    *from_peers, from_storage = outcomes(status)
    assert [(source, lost <= 1) for source, lost in from_peers] == [("peer", True)] * 2
    assert from_storage == ("storage", 3)
    assert "no whole snapshot is left in memory" in running.output
    losses = [row["loss"] for row in metrics_of(job)]
    assert losses == pytest.approx([row["loss"] for row in toy_reference], rel=1e-4)
