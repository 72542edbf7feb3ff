"""Frozen arrays are saved once, whatever happens to the run."""

import shutil
from pathlib import Path

import pytest

from shoal.checkpoint import frozen
from support.freezing import TABLE_BYTES
from support.gates import hold, kill_at
from support.jobs import save, toy_job
from support.processes import Running, metrics_of, shoal_command, snapshot

pytestmark = pytest.mark.long


def tables(job):
    return [(row["a"], row["b"]) for row in metrics_of(job)]


def size_of(folder):
    return sum(map(len, snapshot(folder).values()))


@pytest.mark.extended
@pytest.mark.promise(2)
def test_kills_stages_and_a_rollback_keep_the_whole_model(tmp_path, cluster):
    def staged(folder, slices, **more):
        stages = [{"name": "a", "steps": 6}, {"name": "b", "steps": 4}]
        stages[1]["objective"] = {"scaled": ["b"]}
        settings = {"checkpoint": {"every_steps": 2, "keep": 1}, "cluster": {"slices": slices}}
        settings |= {"mesh": {"across_slices": "fsdp"}, "trainer": "support.freezing:Freezing"}
        return toy_job(folder, stages=stages, **settings, **more)

    job = staged(tmp_path, 2)
    run = Path(job.run_dir)
    hold(job, "checksums-2", 5)
    with Running(job, env=cluster.env) as running:
        kill_at(running, job, "checksums-2", rank=1, committed=0)
        kill_at(running, job, 5, rank=0, committed=4)
        running.ends_with(0)
    a, b = tables(job)[0]
    assert tables(job) == [pytest.approx((a, b * 1.01 ** max(0, n - 6))) for n in range(1, 11)]
    assert [part.name for part in frozen.stored_parts(run / "checkpoints")] == ["2-1-2", "8-1-3"]
    assert size_of(run / "checkpoints/6") < TABLE_BYTES / 20

    other = staged(tmp_path / "other", 1, start_from={"run": run, "step": 6})
    shoal_command("run", save(other), env=cluster.env)
    assert tables(other) == tables(job)[6:]

    shutil.rmtree(run / "frozen")
    refused = shoal_command("run", save(job), env=cluster.env, check=False)
    assert (refused.returncode, refused.stderr.count("the frozen weights")) == (1, 2)
    assert "Finished 10 steps" in shoal_command("run", save(other), env=cluster.env).stdout
