"""The wheel, and the script for Slurm."""

import os
import signal
import subprocess
import sys
import zipfile

import pytest

import shoal
from support.jobs import ENDLESS, ROOT, save, toy_job
from support.processes import BIN, NO_TRACKING, PATIENCE_S, end_family, free_port, until

pytestmark = pytest.mark.long


def test_the_wheel_has_every_file_of_the_source(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "--target=wheel", "-d", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True)
    [wheel] = tmp_path.glob("*.whl")
    source = {
        file.relative_to(ROOT / root).as_posix()
        for root in ("platform", "trainers", "dashboards")
        for file in (ROOT / root).rglob("*.*")
        if file.suffix != ".pyc"
    }
    assert {"shoal/py.typed", "shoal/cli/starter.yaml"} < source
    assert source < set(zipfile.ZipFile(wheel).namelist())


@pytest.mark.extended
def test_the_slurm_script_saves_and_requeues_when_warned(tmp_path):
    """On one node, with stand-ins for Slurm's commands and for the node's address."""
    stand_ins = {"hostname": "echo 127.0.0.1", "scontrol": f'echo "$@" > {tmp_path}/asked'}
    for name, body in stand_ins.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")  # or Ray asks metadata servers
    variables = NO_TRACKING | {
        "PATH": f"{tmp_path}:{BIN}:{os.environ['PATH']}",
        "HOME": str(tmp_path),
        "SLURM_JOB_NUM_NODES": "1",
        "SLURM_JOB_ID": "7",
        "SHOAL_RAY_PORT": str(free_port()),
        "RAY_USAGE_STATS_REPORT_URL": "nowhere",
    }
    job = toy_job(tmp_path, stages=ENDLESS)
    command = [ROOT / "configs/clusters/slurm.sh", save(job)]
    script, run = subprocess.Popen(command, env=os.environ | variables), shoal.Run(job.run_dir)
    try:
        until(
            lambda: script.poll() or ((tmp_path / "run/journal").exists() and run.status()["step"])
        )
        script.send_signal(signal.SIGUSR1)
        assert script.wait(PATIENCE_S) == 75
    finally:
        end_family(script)
    assert (tmp_path / "asked").read_text() == "requeue 7\n"
    assert run.status()["committed_step"] == run.status()["step"] > 0
