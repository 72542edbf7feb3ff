"""Real Ray nodes on loopback. Everything started here is ended by its id."""

import json
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from shoal.control.ray.local_node import LocalNode
from support.processes import BIN, PATIENCE_S, end_family, free_port, until

_ASK = """
import json, os, ray, time
from ray._private import state
from ray.autoscaler.v2.sdk import get_cluster_status
ray.init(logging_level="ERROR")
address = os.environ["RAY_ADDRESS"]
while {wait} and not ({expression}):
    time.sleep(0.2)
print(json.dumps({wait} or ({expression})))
"""


class RayCluster:
    """A head from `ray start`. `variables` go to every command, such as a tracking server's."""

    def __init__(self, cpus, dashboard=False, **variables):
        home = self._home = Path(tempfile.mkdtemp(dir="/tmp"))  # short, for Ray's sockets
        (home / "ray_bootstrap_config.yaml").write_text("{}")  # or it asks metadata servers
        port, dashboard_port, metrics_port = free_port(), free_port(), free_port()
        self.metrics_url = f"http://127.0.0.1:{metrics_port}/metrics"
        self.address, self.url = f"127.0.0.1:{port}", f"http://127.0.0.1:{dashboard_port}"
        connection = {"RAY_AUTH_TOKEN": secrets.token_hex(16), "RAY_ADDRESS": self.address}
        self.env, self._nodes = os.environ | connection | variables, []
        self._private = self.env | {
            "HOME": str(home),
            "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
            "PYTHONUNBUFFERED": "1",
            "RAY_USAGE_STATS_REPORT_URL": "nowhere",  # a head reports that it does not report
        }
        options = {
            "port": port,
            "include-dashboard": dashboard,
            "dashboard-port": dashboard_port,
            "ray-client-server-port": free_port(),
            "metrics-export-port": metrics_port,
            "temp-dir": home,
            "node-ip-address": "127.0.0.1",
            "num-cpus": cpus,
            "object-store-memory": 10**8,
        } | {f"{name}-port": 0 for name in ("dashboard-agent-listen", "min-worker", "max-worker")}
        command = [BIN / "ray", "start", "--head", "--block"]
        command += [f"--{name}={value}" for name, value in options.items()]
        with (log := home / "head.log").open("w") as output:
            self._head = subprocess.Popen(command, stdout=output, stderr=output, env=self._private)
        until(lambda: self._head.poll() is not None or "--block" in log.read_text(), "a Ray head")
        assert self._head.poll() is None, log.read_text()

    def add_node(self, variables=None, **resources):
        self._nodes.append(LocalNode(self.address, self._private | (variables or {}), **resources))
        return self._nodes[-1]

    def remove_nodes(self):
        while self._nodes:
            self._nodes.pop().kill()

    def drain(self, node):
        reason = ["--reason=DRAIN_NODE_REASON_PREEMPTION", "--reason-message=test"]
        deadline = "--deadline-remaining-seconds=600"
        command = [BIN / "ray", "drain-node", f"--node-id={node.id}", *reason, deadline]
        subprocess.run([*command, f"--address={self.address}"], env=self.env, check=True)

    def ask(self, expression):
        """Evaluated in a driver of its own, since this process stays clear of Ray."""
        return self._in_driver(expression, wait=False)

    def until(self, expression):
        """Waits in one such driver until the expression is true."""
        self._in_driver(expression, wait=True)

    def _in_driver(self, expression, wait):
        program = [sys.executable, "-c", _ASK.format(expression=expression, wait=wait)]
        printed = subprocess.check_output(program, env=self.env, timeout=PATIENCE_S)
        return json.loads(printed.splitlines()[-1])

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.remove_nodes()
        if self._head.poll() is None:
            end_family(self._head)
        shutil.rmtree(self._home, ignore_errors=True)
