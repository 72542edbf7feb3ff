"""A run from its launch to its end, and launched again."""

import ipaddress
import itertools
import os
import select
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

import shoal
from shoal.checkpoint import commits
from support.jobs import ENDLESS, save, toy_job
from support.mlflow_store import Tracked
from support.processes import (
    Running,
    alive,
    metrics_of,
    shoal_command,
    snapshot,
    until,
)

pytestmark = pytest.mark.long


@pytest.fixture
def unused_proxy():
    """The variables for a web proxy that nothing may call."""
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        url = f"http://127.0.0.1:{proxy.getsockname()[1]}"
        yield {"http_proxy": url, "https_proxy": url, "no_proxy": ""}
        assert select.select([proxy], [], [], 0)[0] == []


def addresses(processes):
    found = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            found += [
                end.ip for c in process.net_connections() for end in (c.laddr, c.raddr) if end
            ]
    return {getattr(ip, "ipv4_mapped", None) or ip for ip in map(ipaddress.ip_address, found)}


@pytest.mark.promise(5)
@pytest.mark.promise(7)
@pytest.mark.parametrize(
    "ending", [signal.SIGINT, pytest.param(signal.SIGTERM, marks=pytest.mark.extended)]
)
def test_a_private_cluster_stays_on_loopback_and_a_signal_saves_and_leaves_nothing(
    tmp_path, unused_proxy, ending
):
    job = toy_job(
        tmp_path, stages=ENDLESS, cluster={"slices": 2}, checkpoint={"every_steps": 10**6}
    )
    with Running(job, env=os.environ | unused_proxy) as running:
        hosts = running.until(lambda now: now["step"] >= 3)["hosts"]
        refused = shoal_command("run", save(job), "--fresh", check=False)
        assert (refused.returncode, "has a live coordinator" in refused.stderr) == (2, True)

        family = running.family()
        assert len({host["pid"] for host in hosts} & {process.pid for process in family}) == 2
        assert {
            ip.is_loopback for ip in addresses([psutil.Process(running.process.pid), *family])
        } == {True}
        [gcs] = [process for process in family if process.name() == "gcs_server"]
        assert gcs.environ()["RAY_AUTH_MODE"] == "token"
        assert Path(gcs.environ()["HOME"], "ray_bootstrap_config.yaml").exists()
        os.killpg(running.process.pid, ending)  # the whole group, as a terminal does
        status = running.ends_with(75)
    assert (status["state"], status["committed_step"]) == ("stopped", status["step"])
    assert not [process for process in family if alive(process)]
    known = (
        "Starting",
        "Stage",
        "Getting",
        "Memory",
        "step",
        "Saving",
        "Stopped",
        "To open MLflow",
    )
    assert [line for line in running.output.splitlines() if not line.startswith(known)] == []


@pytest.mark.extended
def test_a_run_saves_by_the_clock_and_its_private_cluster_dies_with_a_killed_coordinator(tmp_path):
    saves = {"every_steps": 10**6, "every_seconds": 1.5, "keep": 9}
    job = toy_job(tmp_path, stages=ENDLESS, cluster={"slices": 2}, checkpoint=saves)
    with Running(job) as running:
        timed = running.until(lambda now: len(now["checkpoints"]) >= 3)["checkpoints"]
        family = running.family()
        [home] = [Path(p.environ()["HOME"]) for p in family if p.name() == "gcs_server"]
        running.process.kill()
        status = running.ends_with(-signal.SIGKILL)
    assert (status["state"], status["incidents"]) == ("stopped", [])
    until(lambda: not any(map(alive, family)), "every process to end")
    assert not home.exists()
    assert all(later - earlier > 1 for earlier, later in itertools.pairwise(timed))
    folder = Path(job.run_dir, "checkpoints")
    assert set(timed) <= set(commits.committed_steps(folder))
    assert not any(commits.find_damage(folder / str(step)) for step in timed)


@pytest.mark.promise(3)
def test_the_same_command_resumes_extends_refuses_or_starts_afresh(tmp_path, cluster, mlflow):
    job = toy_job(tmp_path)

    def run(*arguments, **options):
        return shoal_command("run", save(job), *arguments, env=cluster.env, **options)

    run()
    first = metrics_of(job)
    assert "Stage" not in run().stdout
    assert metrics_of(job) == first

    before = snapshot(job.run_dir)
    refused = run("seed=1", "model.width=8", "data.train=x", "stages.0.name=b", check=False)
    assert (refused.returncode, snapshot(job.run_dir)) == (2, before)
    for named in ("seed was 0 and is now 1", "model.width", "data.train", "stages.0.name"):
        assert named in refused.stderr

    stages = "stages=[{name: only, steps: 22, optimizer: {lr: 0.01}}, {name: later, steps: 1}]"
    machines = ("cluster.devices_per_host=2", "mesh.data=2", "memory.mode=minimal")
    output = run(stages, *machines, "tracking.experiment=moved", f"tracking.uri={mlflow}").stdout
    assert "stages.0.optimizer.lr changes from 0.05 to 0.01 after step 20" in output
    assert metrics_of(job)[:20] == first
    assert [row["lr"] for row in metrics_of(job)[20:]] == pytest.approx([0.01, 0.01, 0.05])
    moved = toy_job(tmp_path, tracking={"experiment": "moved"})
    assert Tracked(moved, mlflow).steps("loss") == list(range(1, 24))

    run("seed=1", "--fresh")
    assert len(shoal.Run(f"{job.run_dir}.old-1").metrics()) == 23
    assert [row["step"] for row in metrics_of(job)] == list(range(1, 21))


@pytest.mark.extended
def test_the_sdk_runs_jobs_one_after_another_and_inside_a_ray_driver(tmp_path, cluster):
    stages = [{"name": "a", "steps": 2}, {"name": "b", "steps": 1}]
    job = toy_job(tmp_path, trainer="support.trainers:Peeking", stages=stages)
    program = f"""
import os, psutil, ray, shoal
address = os.environ.pop("RAY_ADDRESS")
for name in ("first", "second", "driver"):
    if name == "driver":
        assert not ray.is_initialized() and not psutil.Process().children()
        ray.init(address)
    run = shoal.run(shoal.load_job({str(save(job))!r}, {{"run_dir": name}}))
    assert run.wait()["state"] == "finished"
assert ray.is_initialized()
"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, env=cluster.env, check=True)
    for name in ("first", "second", "driver"):
        rows = shoal.Run(tmp_path / name).metrics()
        seen = [(row["now"], row["later"], row["drained"]) for row in rows]
        assert seen == [(6, 12, 0), (12, 0, 0), (18, 0, 2)]
