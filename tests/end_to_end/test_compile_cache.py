"""Launches share compiled programs, and train the same with or without them."""

import pickle
import re
from pathlib import Path

import pytest

from support.gates import await_hold, gate, hold
from support.jobs import toy_job
from support.processes import NO_TRACKING, Running, metrics_of, training_values
from support.ray_nodes import RayCluster

pytestmark = pytest.mark.long

STAGES = [{"name": "a", "steps": 4}, {"name": "b", "steps": 4, "data": {"batch_size": 8}}]


class Planted:
    """Makes a file if it is ever unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def programs(job, outcome):
    """Each (name, stage) of which a worker's log reports this outcome."""
    text = "".join(log.read_text() for log in Path(job.run_dir, "logs").glob("*worker*.log"))
    return set(re.findall(rf"Program (\w+) \(stage (\d), .*\): {outcome}", text))


def test_launches_share_programs_and_never_run_a_damaged_or_foreign_one(tmp_path):
    cache, trap = tmp_path / "cache", tmp_path / "unpickled"
    cold, warm, spoiled = (
        toy_job(tmp_path / name, stages=STAGES, cluster={"slices": 2})
        for name in ("cold", "warm", "spoiled")
    )
    with RayCluster(cpus=2, SHOAL_CACHE=str(cache), **NO_TRACKING) as cluster:
        hold(cold, 3)
        with Running(cold, env=cluster.env) as running:
            await_hold(running, cold, 3)
            running.until(lambda _: ("step", "1") in programs(cold, "compiled"))  # ahead of need
            gate(cold, "hold", 3).unlink()
            running.ends_with(0)
        with Running(warm, env=cluster.env) as running:
            running.ends_with(0)

        entries = sorted((cache / "compilation/entries").iterdir())
        contents = [entry.read_bytes() for entry in entries]
        for n, (entry, own) in enumerate(zip(entries, contents, strict=True)):
            flipped = own[:999] + bytes([own[999] ^ 1]) + own[1000:]
            planted = own[:32] + pickle.dumps(Planted(trap))
            entry.write_bytes([flipped, planted, contents[n - 1], own[:-1]][n % 4])
        with Running(spoiled, env=cluster.env) as running:
            running.ends_with(0)

    assert programs(warm, "compiled") == set()
    assert programs(warm, "found") == programs(cold, "compiled") | programs(cold, "found")
    assert programs(spoiled, "compiled") == programs(cold, "compiled")
    assert not trap.exists()
    losses = [training_values(metrics_of(job)) for job in (cold, warm, spoiled)]
    assert len(losses[0]) == 8
    assert losses[0] == losses[1] == losses[2]


@pytest.mark.extended
def test_hosts_with_separate_caches_load_together_or_compile_together(tmp_path, nodes):
    """One host has a full cache, and the other has one that cannot be written."""
    (tmp_path / "a-file").touch()
    nodes.add_node({"SHOAL_CACHE": str(tmp_path / "cache")})
    nodes.add_node({"SHOAL_CACHE": str(tmp_path / "a-file")})
    jobs = [toy_job(tmp_path / name, stages=STAGES, cluster={"slices": 2}) for name in "xy"]
    for job in jobs:
        with Running(job, env=nodes.env) as running:
            assert running.ends_with(0)["incidents"] == []
    # Only the programs that the first host owns are found, whichever rank it has.
    found, compiled = programs(jobs[1], "found"), programs(jobs[1], "compiled")
    assert (("step", "0") in found) == (("init", "0") in compiled) != (("init", "0") in found)
    assert training_values(metrics_of(jobs[0])) == training_values(metrics_of(jobs[1]))
