"""The real command, and real Ray nodes on loopback. Everything started here is ended by its id."""

import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

import shoal
from support.jobs import save

BIN = Path(sys.executable).parent
PATIENCE_S = 300
# `ray start --address` works only in the mode that finds its address through a public DNS server.
JOIN = """
import signal, sys
from ray._private.node import Node
from ray._private.parameter import RayParams
settings = RayParams(
    gcs_address=sys.argv[1], node_ip_address="127.0.0.1", num_cpus=1, object_store_memory=10**8,
    dashboard_agent_listen_port=0, min_worker_port=0, max_worker_port=0,
)
node = Node(settings, head=False)
print("joined")
signal.pause()
"""


def until(condition, what=""):
    """Returns the condition's first true value."""
    deadline = time.monotonic() + PATIENCE_S
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still waiting for {what or condition}"
        time.sleep(0.05)
    return value


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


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
    return [json.loads(line) for line in shoal_command("metrics", job.run_dir).stdout.splitlines()]


def training_values(rows):
    """Without what depends on the machine."""
    machine = ("step_time_s", "tokens_per_s", "memory/")
    return [{k: v for k, v in row.items() if not k.startswith(machine)} for row in rows]


def runs_on(hosts):
    return lambda status: status["state"] == "running" and len(status["hosts"]) == hosts


class Running:
    """`shoal run` in the background."""

    def __init__(self, job, *arguments, env=None):
        self.run = shoal.Run(job.run_dir)
        path = save(job)
        self._log = path.with_name(f"console-{secrets.token_hex(3)}.txt")
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [BIN / "shoal", "run", path, *arguments],
                stdout=log,
                stderr=log,
                env=env,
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
            assert self.process.poll() is None, self.output
            with suppress(shoal.JobError):
                return condition(status := self.run.status()) and status

        return until(holds)

    def ends_with(self, code):
        assert self.process.wait(PATIENCE_S) == code, self.output
        assert "Traceback" not in self.output
        return self.run.status()

    def family(self):
        return psutil.Process(self.process.pid).children(recursive=True)


class RayCluster:
    def __init__(self, cpus):
        home = Path(tempfile.mkdtemp(dir="/tmp"))  # short, for the sake of Ray's sockets
        (home / "ray_bootstrap_config.yaml").write_text("{}")  # or it asks metadata servers
        self._home, self._nodes = home, []
        port, dashboard = free_port(), free_port()
        self.address, self.url = f"127.0.0.1:{port}", f"http://127.0.0.1:{dashboard}"
        self.token = secrets.token_hex(16)
        self.env = os.environ | {"RAY_AUTH_TOKEN": self.token, "RAY_ADDRESS": self.address}
        options = {
            "port": port,
            "dashboard-port": dashboard,
            "ray-client-server-port": free_port(),
            "temp-dir": home,
            "node-ip-address": "127.0.0.1",
            "num-cpus": cpus,
            "object-store-memory": 10**8,
        } | {f"{name}-port": 0 for name in ("dashboard-agent-listen", "min-worker", "max-worker")}
        flags = [f"--{name}={value}" for name, value in options.items()]
        self._start([BIN / "ray", "start", "--head", "--block", *flags], ready="--block")

    def add_node(self):
        return self._start([sys.executable, "-c", JOIN, self.address], ready="joined")

    def _start(self, command, ready):
        log = self._home / f"node-{len(self._nodes)}.log"
        private = {
            "HOME": str(self._home),
            "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
            "PYTHONUNBUFFERED": "1",
            "RAY_USAGE_STATS_REPORT_URL": "nowhere",  # a head reports that it does not report
        }
        with log.open("w") as output:
            node = subprocess.Popen(command, stdout=output, stderr=output, env=self.env | private)
        self._nodes.append(node)
        until(lambda: node.poll() is not None or ready in log.read_text(), "a Ray node")
        assert node.poll() is None, log.read_text()
        return node

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for node in self._nodes:
            if node.poll() is None:
                end_family(node)
        shutil.rmtree(self._home, ignore_errors=True)
