"""Nodes that come and go."""

import itertools
import os
import signal

import psutil
import pytest

from support.gates import await_hold, gate, hold
from support.in_process import programs_of
from support.jobs import ENDLESS, toy_job
from support.processes import NO_TRACKING, Running, metrics_of, placement_of, runs_on, shoal_command
from support.trainers import digest

pytestmark = pytest.mark.long
ELASTIC = {"slices": {"min": 1, "max": 2}}
RARELY = {"every_steps": 10**6}


def sizes(job):
    return [size for size, _ in itertools.groupby(row["devices"] for row in metrics_of(job))]


def summary(status):
    return [(incident["category"], incident["steps_lost"] > 0) for incident in status["incidents"]]


@pytest.mark.promise(1)
def test_from_two_nodes_to_one_and_back_every_batch_is_the_same(tmp_path, nodes):
    for name, words in (("a", 9), ("b", 4)):
        (tmp_path / name).mkdir()
        for n in range(7):
            (tmp_path / name / f"{n}.txt").write_text(f"{name}{n} " * (words + n))
    mixture = [{"path": tmp_path / "a", "weight": 3}, {"path": tmp_path / "b", "weight": 1}]
    data = {"train": mixture, "seq_len": 8, "batch_size": 5}  # an epoch of each is about 10 steps
    settings = {"trainer": "support.trainers:Digesting", "stages": ENDLESS, "data": data}
    job = toy_job(tmp_path, cluster=ELASTIC, checkpoint={"every_steps": 50}, **settings)
    kept, doomed = nodes.add_node(), nodes.add_node()
    hold(job, 58)
    with Running(job, env=nodes.env) as running:
        running.until(lambda now: now["committed_step"] == 50)
        [actor] = [
            psutil.Process(host["pid"]).parents()[1]
            for host in await_hold(running, job, 58)["hosts"]
            if host["node_id"] == kept.id
        ]
        doomed.kill()
        gate(job, "hold", 58).unlink()
        running.until(lambda now: runs_on(1)(now) and now["step"] > 80)
        nodes.add_node()
        grown = running.until(runs_on(2))
        assert psutil.Process(grown["hosts"][0]["pid"]).parents()[1] == actor  # never given up
        running.until(lambda now: now["step"] > grown["step"] + 30)
        running.run.stop()
        status = running.ends_with(75)
    assert summary(status) == [("preemption", True), ("resize", False)]
    assert "was lost" in status["incidents"][0]["cause"]
    assert sizes(job) == [2, 1, 2]
    assert "raylet" not in running.output

    [reference] = programs_of(toy_job(tmp_path / "reference", **settings))
    rows, examples = metrics_of(job), reference.stage.examples
    batches = (examples("train", reference.spec.example_indices(n + 1)) for n in range(len(rows)))
    assert [row["loss"] for row in rows] == [digest(batch) for batch in batches]


@pytest.mark.extended
def test_a_slice_goes_as_a_whole_and_the_run_waits_visibly_for_another(tmp_path, nodes):
    job = toy_job(tmp_path, cluster={"hosts_per_slice": 2, "max_failures": 0})
    _, doomed = nodes.add_node(), nodes.add_node()
    hold(job, 8)
    with Running(job, env=nodes.env) as running:
        running.until(lambda now: now["committed_step"] == 5)
        hosts = await_hold(running, job, 8)["hosts"]
        [rank] = [host["rank"] for host in hosts if host["node_id"] == doomed.id]
        doomed.kill()
        gate(job, "hold", 8).unlink()
        waiting = running.until(lambda now: now["state"] == "waiting")
        assert waiting["hosts"] == []
        assert not any(psutil.pid_exists(host["pid"]) for host in hosts)
        demand = "get_cluster_status(address).resource_demands.placement_group_demand"
        wanted = f"[[b.bundle, b.count] for group in {demand} for b in group.bundles_by_count]"
        nodes.until(f"{wanted} == {[[{'CPU': 1}, 2]]}")
        nodes.add_node()
        status = running.ends_with(0)
    [incident] = status["incidents"]
    assert incident["cause"] == f"the host of rank {rank} on node 127.0.0.1 was lost"
    assert (incident["category"], incident["steps_lost"]) == ("preemption", 2)
    assert "Waiting: Ray has 0 of the 1 slices needed, each 2 hosts" in running.output


@pytest.mark.extended
def test_a_drain_loses_no_step_and_workers_hear_of_the_live_slices_only(tmp_path, nodes):
    stale = {"MEGASCALE_COORDINATOR_ADDRESS": "stale", "MEGASCALE_NUM_SLICES": "9"}
    stale |= {"MEGASCALE_SLICE_ID": "8", "MEGASCALE_PORT": "7"}
    by_id = {node.id: node for node in [nodes.add_node(stale) for _ in range(3)]}
    job = toy_job(tmp_path, stages=ENDLESS, cluster={"slices": {"max": 3}}, checkpoint=RARELY)
    seen = []
    with Running(job, env=nodes.env) as running:
        for slices in (3, 2, 1):
            hosts = running.until(runs_on(slices))["hosts"]
            seen.append([placement_of(host["log"]) for host in hosts])
            if slices == 3:
                nodes.drain(by_id[hosts[0]["node_id"]])
            elif slices == 2:  # as when a machine vanishes: its connections stay open
                for process in by_id[hosts[1]["node_id"]].processes():
                    process.suspend()
        running.run.stop()
        status = running.ends_with(75)
    assert summary(status) == [("preemption", False), ("preemption", True)]
    assert [incident["cause"] for incident in status["incidents"]] == [
        "Ray is draining the host of rank 0 on node 127.0.0.1",
        "the host of rank 1 on node 127.0.0.1 was lost",
    ]
    for slices, workers in zip((3, 2), seen, strict=False):
        assert [[worker[name] for name in stale] for worker in workers] == [
            ["127.0.0.1", str(slices), str(index), "8081"] for index in range(slices)
        ]
    assert stale.keys().isdisjoint(seen[2][0])


@pytest.mark.extended
@pytest.mark.promise(9)
def test_a_new_host_that_cannot_start_is_named_and_holds_nothing_up(tmp_path, nodes):
    (tmp_path / "broken").mkdir()
    (tmp_path / "broken/jax.py").write_text("import os; os._exit(3)")
    job = toy_job(tmp_path, stages=ENDLESS, cluster=ELASTIC)
    nodes.add_node()
    with Running(job, env=nodes.env) as running:
        worker = running.until(runs_on(1))["hosts"][0]["pid"]
        nodes.add_node({"PYTHONPATH": str(tmp_path / "broken")})
        running.until(
            lambda _: "did not start: importing the trainer ended with code 3" in running.output
        )
        os.kill(worker, signal.SIGKILL)
        running.until(lambda now: runs_on(1)(now) and now["incidents"])
        running.run.stop()
        assert len(running.ends_with(75)["incidents"]) == 1


@pytest.mark.extended
def test_resizing_and_notice_lose_no_step(tmp_path, cluster):
    job = toy_job(tmp_path, stages=ENDLESS, cluster=ELASTIC | {"notice_s": 4}, checkpoint=RARELY)
    with Running(job, env=cluster.env) as running:
        running.until(runs_on(2))
        assert shoal_command("resize", job.run_dir, 3, check=False).returncode == 2
        shoal_command("resize", job.run_dir, 1)
        running.until(runs_on(1))
        running.run.resize(2)
        os.kill(running.until(runs_on(2))["hosts"][1]["pid"], signal.SIGTERM)
        running.until(lambda now: len(now["hosts"]) == 1)  # without the host that is about to go
        running.until(runs_on(2))  # it has not gone after all
        running.run.stop()
        status = running.ends_with(75)
    assert summary(status)[:3] == [("resize", False), ("resize", False), ("preemption", False)]
    assert sizes(job)[:3] == [2, 1, 2]
    assert status["replays"]["compared"] == sum(i["steps_lost"] for i in status["incidents"]) == 0


@pytest.mark.extended
@pytest.mark.promise(1)
def test_a_stage_gets_its_own_size_and_mesh(tmp_path, cluster, toy_reference):
    wide = {"cluster": {"slices": 2}, "mesh": {"across_slices": "fsdp"}}
    stages = [
        {"name": "a", "steps": 7},
        {"name": "b", "steps": 7, **wide},
        {"name": "c", "steps": 6},
    ]
    job = toy_job(tmp_path, stages=stages)
    with Running(job, env=cluster.env) as running:
        assert running.ends_with(0)["incidents"] == []
    assert sizes(job) == [1, 2, 1]
    assert "Stage b: training 16 of 16 parameters, data=1 fsdp=2" in running.output
    losses = [row["loss"] for row in toy_reference]
    assert [row["loss"] for row in metrics_of(job)] == pytest.approx(losses, rel=1e-4)


@pytest.mark.extended
def test_the_drill_loses_a_host_and_gets_it_back(tmp_path):
    job = toy_job(tmp_path, stages=ENDLESS, cluster=ELASTIC)
    with Running(job, command="drill", env=os.environ | NO_TRACKING) as running:
        running.until(lambda now: runs_on(2)(now) and len(now["incidents"]) == 2)
        family = running.family()
        running.run.stop()
        status = running.ends_with(75)
    assert [category for category, _ in summary(status)] == ["preemption", "resize"]
    assert sizes(job) == [2, 1, 2]
    assert running.output.index("Drill: killing") < running.output.index("Drill: starting")
    assert psutil.wait_procs(family, timeout=10)[1] == []
