"""The real command. Everything started here is ended by its id."""

import itertools
import json
import os
import re
import runpy
import secrets
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

import shoal
from shoal.rundir.directory import RunDirectory
from shoal.tracking.history import History
from shoal.tracking.journal import read_journal
from support.jobs import ROOT, save

UNTRACKED = runpy.run_path(str(ROOT / "tests/sitecustomize.py"))["UNTRACKED"]
BIN = Path(sys.executable).parent
PATIENCE_S = int(os.environ.get("SHOAL_TEST_PATIENCE_S", 1200))
LIBTPU = Path(sys.prefix, "libtpu")
WITH_LIBTPU = os.environ | {"PYTHONPATH": f"{ROOT / 'tests'}:{LIBTPU}"}
WITH_CUDA = os.environ | {
    "PYTHONPATH": f"{ROOT / 'tests'}:{Path(sys.prefix, 'cuda')}",
    "XLA_FLAGS": "",
}
needs_libtpu = pytest.mark.libtpu
# A launch with these variables starts no MLflow mirror, unless its job sets `tracking.uri`.
NO_TRACKING = {"MLFLOW_TRACKING_URI": UNTRACKED}


def until(condition, what=""):
    """Returns the condition's first true value. A costly condition is polled less often."""
    deadline = time.monotonic() + PATIENCE_S
    while True:
        began = time.monotonic()
        if value := condition():
            return value
        assert began < deadline, f"still waiting for {what or condition}"
        time.sleep(min(1, max(0.1, 4 * (time.monotonic() - began))))


def at_default_optimisation(cache):
    """The environment of a launch that compiles as a user's does, where other tests use level 0.

    Workers inherit XLA's flags from their Ray node, so the launch starts a private cluster. With
    a cache of its own it loads no program that another test compiled.
    """
    variables = {name: value for name, value in os.environ.items() if name != "XLA_FLAGS"}
    return variables | {"SHOAL_CACHE": str(cache)}


# Above Ray's workers' ports, and below those that the kernel gives to any socket that asks.
# Each pytest worker has its own share, which it shuffles in case another suite is running.
_WORKER = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
_OWN_PORTS = range(20_000 + _WORKER, 32_768, 16)
_ports = itertools.cycle(secrets.SystemRandom().sample(_OWN_PORTS, len(_OWN_PORTS)))


def free_port():
    """Returns a port that nothing else takes before the caller's server has begun to listen."""
    while True:
        with suppress(OSError), socket.socket() as probe:
            probe.bind(("127.0.0.1", port := next(_ports)))
            return port


def alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def end_family(process):
    with suppress(psutil.NoSuchProcess):
        for member in [psutil.Process(process.pid), *psutil.Process(process.pid).children(True)]:
            with suppress(psutil.NoSuchProcess):
                member.kill()
    process.wait()


def shoal_command(*arguments, check=True, **options):
    command = [BIN / "shoal", *map(str, arguments)]
    done = subprocess.run(
        command, capture_output=True, text=True, timeout=PATIENCE_S, check=False, **options
    )
    assert not (check and done.returncode), done.stdout + done.stderr
    return done


def metrics_of(job):
    return shoal.Run(job.run_dir).metrics()


def printed_metrics(job):
    return [json.loads(line) for line in shoal_command("metrics", job.run_dir).stdout.splitlines()]


def training_values(rows):
    """Without what depends on the machine."""
    machine = ("step_time_s", "data_wait_s", "tokens_per_s", "flops_per_s", "mfu", "memory/")
    return [{k: v for k, v in row.items() if not k.startswith(machine)} for row in rows]


def snapshot(folder, but=None):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {file: file.read_bytes() for file in files if file.parent.name != but}


def placement_of(log):
    """The rank and the variables that a worker's log opens with."""
    rank, variables = re.search(r"Rank (\d+) on .*, with (.*)", Path(log).read_text()).groups()
    return json.loads(variables) | {"rank": int(rank)}


def runs_on(hosts):
    return lambda status: status["state"] == "running" and len(status["hosts"]) == hosts


class _FollowedRun(shoal.Run):
    """Reads each entry of the journal once, however often its status is polled."""

    def __init__(self, run_dir):
        super().__init__(run_dir)
        self._journal, self._so_far, self._read = RunDirectory(run_dir).journal, History(), 0

    def _history(self):
        if not self._read:
            super()._history()  # raises until the run exists
        for entry in read_journal(self._journal, self._read):
            self._so_far.apply(entry)
            self._read = entry.number
        return self._so_far


class Running:
    """`shoal run` in the background."""

    def __init__(self, job, *arguments, env=None, command="run", folder=None):
        self.run = shoal.Run(job.run_dir)
        self._polled = self.run if "--fresh" in arguments else _FollowedRun(job.run_dir)
        path = save(job, folder and folder / "job.yaml")
        self._log = path.with_name(f"console-{secrets.token_hex(3)}.txt")
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [BIN / "shoal", command, path, *arguments],
                stdout=log,
                stderr=log,
                env=env,
                cwd=folder,
                start_new_session=True,
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.process.poll() is None:
            end_family(self.process)

    @property
    def output(self):
        return self._log.read_text()

    def until(self, condition):
        """Waits for a condition on the run's status, and returns that status."""

        def holds():
            ended = self.process.poll() is not None
            with suppress(shoal.JobError):
                if condition(status := self._polled.status()):
                    return status
            assert not ended
            return None

        try:
            return until(holds)
        except AssertionError as error:
            error.add_note(self.output)
            raise

    def ends_with(self, code):
        assert self.process.wait(PATIENCE_S) == code, self.output
        assert "Traceback" not in self.output
        return self.run.status()

    def family(self):
        return psutil.Process(self.process.pid).children(recursive=True)


def await_status(job, condition):
    """Waits for a condition on a run that something else has started, and returns its status."""
    run = _FollowedRun(job.run_dir)

    def holds():
        with suppress(shoal.JobError):
            status = run.status()
            assert status["state"] != "failed", status["detail"]
            return condition(status) and status

    return until(holds)


def trains_on(hosts, after=0):
    """Holds once the run has that many hosts and no open incident, and is past that step."""
    return lambda now: (
        runs_on(hosts)(now) and now["step"] > after and all(i["over"] for i in now["incidents"])
    )
