"""Nodes that fail, hang or dawdle whenever they are used."""

from pathlib import Path

import numpy as np
import pytest

from support.gates import await_hold, gate, hold
from support.in_process import programs_of
from support.jobs import ENDLESS, toy_job
from support.processes import Running, metrics_of, runs_on, shoal_command
from support.tiers import extended

pytestmark = pytest.mark.long
EACH_STEP = {"every_steps": 1000, "snapshot_every_steps": 1}


def named_nodes(cluster, names):
    return {name: cluster.add_node({"NODE_NAME": name}).id for name in names}


def node_ids(listed):
    return {each["node_id"] for each in listed}


@pytest.mark.promise(9)
@pytest.mark.parametrize(
    ("action", "cause"), [("raise", "told to fail"), extended("hold", "hung in step")]
)
def test_of_four_nodes_the_one_that_always_fails_is_cordoned_and_the_rest_finish(
    tmp_path, nodes, action, cause
):
    ids = named_nodes(nodes, "abcd")
    size = {"slices": {"min": 1, "max": 4}, "hang_timeout_s": 10 if action == "hold" else None}
    job = toy_job(tmp_path, cluster=size, checkpoint=EACH_STEP, data={"batch_size": 12})
    for step in range(4, 21):
        gate(job, action, f"{step}@b").touch()
    with Running(job, env=nodes.env) as running:
        status = running.ends_with(0)
    [cordoned] = status["cordoned"]
    assert (cordoned["node_id"], cause in cordoned["reason"]) == (ids["b"], True)
    assert [(i["category"], i["steps_lost"]) for i in status["incidents"]] == [("failure", 0)] * 2
    assert (
        f"Cordoned: node 127.0.0.1 ({ids['b'][:8]})" in shoal_command("status", job.run_dir).stdout
    )
    rows = metrics_of(job)
    assert [row["devices"] for row in rows] == [4] * 3 + [3] * 17
    [undisturbed] = programs_of(toy_job(tmp_path / "reference", data={"batch_size": 12}))
    model = undisturbed.initial_model()
    state = model, undisturbed.begin(model, None)
    for step, row in enumerate(rows, 1):
        batches = (undisturbed.batches.train(step),)
        *state, metrics = undisturbed.step(*state, batches, np.int32(step))
        assert row["loss"] == pytest.approx(float(metrics["loss"]), rel=1e-4)


@pytest.mark.extended
@pytest.mark.promise(9)
def test_ray_offers_a_cordoned_node_to_no_launch_until_the_user_lifts_the_cordon(tmp_path, nodes):
    ids = named_nodes(nodes, "ab")
    job = toy_job(tmp_path, cluster={"slices": 2}, checkpoint=EACH_STEP)
    gate(job, "raise", "4@a").touch()
    with Running(job, env=nodes.env) as running:
        waiting = running.until(lambda now: now["state"] == "waiting")
        assert node_ids(waiting["cordoned"]) == {ids["a"]}
        running.run.stop()
        running.ends_with(75)
    gate(job, "raise", "4@a").unlink()
    with Running(job, env=nodes.env) as running:
        running.until(lambda now: now["state"] == "waiting")
        refused = shoal_command("uncordon", job.run_dir, "nobody", check=False)
        assert (refused.returncode, ids["a"][:8] in refused.stderr) == (2, True)
        shoal_command("uncordon", job.run_dir, ids["a"][:8])
        assert running.ends_with(0)["cordoned"] == []


@pytest.mark.extended
@pytest.mark.parametrize("slices", [3, {"min": 1, "max": 3}], ids=["fixed", "elastic"])
def test_a_fault_that_follows_the_run_ends_it_and_leaves_no_node_cordoned(tmp_path, nodes, slices):
    named_nodes(nodes, "abc")
    job = toy_job(tmp_path, cluster={"slices": slices}, checkpoint=EACH_STEP)
    gate(job, "raise", 4).touch()
    with Running(job, env=nodes.env) as running:
        status = running.ends_with(1)
    assert (status["cordoned"], len(status["incidents"])) == ([], 3)
    assert "told to fail" in status["detail"]


@pytest.mark.extended
def test_a_node_that_is_steadily_slow_is_reported(tmp_path, nodes):
    ids = named_nodes(nodes, "abc")
    job = toy_job(tmp_path, stages=ENDLESS, cluster={"slices": 3})
    gate(job, "dawdle", "any@c").touch()
    with Running(job, env=nodes.env) as running:
        status = running.until(lambda now: runs_on(3)(now) and now["stragglers"])
        assert node_ids(status["stragglers"]) == {ids["c"]}
        gate(job, "dawdle", "any@c").unlink()
        running.until(lambda now: not now["stragglers"])
    assert f"({ids['c'][:8]}) is steadily slow" in running.output


@pytest.mark.extended
def test_the_size_that_a_lost_slice_calls_for_is_compiled_ahead(tmp_path, nodes):
    by_id = {node.id: node for node in [nodes.add_node() for _ in range(2)]}
    job = toy_job(tmp_path, cluster={"slices": {"min": 1, "max": 2}}, checkpoint=EACH_STEP)
    hold(job, 8)
    with Running(job, env=nodes.env) as running:
        first, second = await_hold(running, job, 8)["hosts"]
        log = Path(first["log"])
        running.until(lambda _: log.read_text().count("Program step") == 2)
        by_id[first["node_id"]].kill()
        [survivor] = running.until(lambda now: len(now["hosts"]) == 1)["hosts"]
        gate(job, "hold", 8).unlink()
        running.ends_with(0)
    assert survivor["node_id"] == second["node_id"]
    assert "Program step" not in Path(survivor["log"]).read_text()
