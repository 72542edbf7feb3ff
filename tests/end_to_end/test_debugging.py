"""Finding out what went wrong: mistakes in the user's code, `--debug` and `shoal logs`."""

import os
import re
import subprocess
from pathlib import Path

import pytest

import shoal
from support.gates import await_hold, gate, hold
from support.jobs import save, toy_job
from support.processes import (
    BIN,
    NO_TRACKING,
    PATIENCE_S,
    Running,
    metrics_of,
    shoal_command,
    training_values,
)
from support.tiers import extended

pytestmark = pytest.mark.long
MODULE = """import numpy as np
from flax import nnx

from shoal.kit.flax_trainer import FlaxTrainer


class Mine(FlaxTrainer):
    def module(self, rngs):
        {module}
        return nnx.Linear(2, 1, rngs=rngs)

    def examples(self, data, split, indices):
        {examples}
        return dict(x=np.c_[np.sin(indices), np.cos(indices)])

    def loss(self, module, batch):
        {loss}
        return (module(batch["x"])[:, 0] - 1) ** 2
"""
LINES = {"module": 9, "examples": 13, "loss": 17}
WITHOUT_RAY = os.environ | NO_TRACKING | {"RAY_ADDRESS": "nowhere"}


def job_with(tmp_path, **lines):
    (tmp_path / "mine.py").write_text(MODULE.format(**dict.fromkeys(LINES, "") | lines))
    job = toy_job(tmp_path, trainer="mine:Mine", cluster={"slices": 2})
    return job, save(job)


@pytest.mark.parametrize(
    ("method", "line", "error"),
    [
        ("loss", "batch['x'] @ batch['x']", "TypeError: dot_general requires"),
        extended("examples", "data.colum", "AttributeError"),
        extended("module", "nnx.Linear(2, rngs=rngs)", "TypeError"),
        extended("loss", "if", "SyntaxError"),
    ],
)
def test_a_mistake_that_tracing_finds_is_refused_before_any_machine(tmp_path, method, line, error):
    job, path = job_with(tmp_path, **{method: line})
    done = shoal_command("run", path, env=os.environ | NO_TRACKING, check=False)
    first, code, *_ = done.stderr.splitlines()
    assert first.startswith(f"error: {tmp_path}/mine.py:{LINES[method]}")
    assert error in first
    assert (done.returncode, code.strip(), Path(job.run_dir).exists()) == (2, line, False)


def test_a_later_mistake_is_told_once_and_not_retried_and_the_logs_have_it(tmp_path, cluster):
    job, path = job_with(tmp_path, examples="print('at', indices[0]); 1 / int(indices[0] < 30)")
    done = shoal_command("run", path, env=cluster.env, check=False)
    assert done.stderr.startswith(f"error: {tmp_path}/mine.py:13, in examples: ZeroDivisionError")
    assert (done.returncode, (done.stdout + done.stderr).count("ZeroDivisionError")) == (1, 1)
    assert len(shoal.Run(job.run_dir).status()["incidents"]) == 1

    both, second = (shoal_command("logs", job.run_dir, *more).stdout for more in ([], ["--rank=1"]))
    assert re.findall(r"==> rank (\d)", both) == ["0", "1"]
    assert "Traceback" in both
    assert ("at 3\n" in second, "at 6\n" in second, "at 6\n" in both) == (True, False, True)
    refused = shoal_command("logs", job.run_dir, "--rank=2", check=False)
    assert (refused.returncode, "from 0 to 1" in refused.stderr) == (2, True)


@pytest.mark.extended
def test_following_the_logs_ends_with_the_run(tmp_path, cluster):
    hold(job := toy_job(tmp_path), 3)
    with Running(job, env=cluster.env) as running:
        await_hold(running, job, 3)
        command = [BIN / "shoal", "logs", job.run_dir, "--follow"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as follower:
            heading = follower.stdout.readline()
            assert follower.poll() is None
            gate(job, "hold", 3).unlink()
            followed = heading + follower.stdout.read()
        running.ends_with(0)
    assert follower.wait(PATIENCE_S) == 0
    assert followed == shoal_command("logs", job.run_dir).stdout


def test_debug_trains_as_a_normal_run_and_a_normal_run_goes_on_from_it(
    tmp_path, cluster, toy_reference
):
    job = toy_job(tmp_path, cluster={"slices": 2})
    shoal_command("run", save(job), "stages.0.steps=12", "--debug", env=WITHOUT_RAY)
    assert shoal.Run(job.run_dir).status()["checkpoints"] == [5, 10, 12]
    shoal_command("run", save(job), env=cluster.env)
    assert training_values(metrics_of(job)) == toy_reference


def test_debug_stops_at_a_breakpoint_and_quitting_leaves_a_run_that_resumes(tmp_path):
    job, path = job_with(tmp_path, examples="indices[0] == 66 and breakpoint()")
    options = {"env": WITHOUT_RAY, "check": False}
    done = shoal_command("run", path, "--debug", input="p indices.tolist()\nquit\ny\n", **options)
    assert (done.returncode, "(Pdb) [66, 67, 68]" in done.stdout) == (75, True), done.stderr
    assert shoal_command("run", path, "--debug", input="continue\n", **options).returncode == 0
    assert [row["step"] for row in metrics_of(job)] == [*range(1, 21)]


@pytest.mark.extended
def test_debug_shows_the_traceback(tmp_path):
    job, path = job_with(tmp_path, loss="batch['y']")
    done = shoal_command("run", path, "--debug", env=WITHOUT_RAY, check=False)
    assert f'File "{tmp_path}/mine.py", line 17, in loss' in done.stderr
    assert (done.returncode, shoal.Run(job.run_dir).status()["state"]) == (1, "failed")
