"""A Ray cluster whose nodes each have a network namespace, so that they can be cut off.

It needs iproute2, and must itself run in a network namespace of its own: see `isolated`.
"""

import itertools
import os
import secrets
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

_SUBNET, _PORT = "10.77.0", 6379
_OBJECT_STORE_BYTES = 100 << 20
_NODE = """
import sys
from shoal.control.ray import internals
print("joined as", internals.start_node(sys.argv[1], {"CPU": 1}, int(sys.argv[3]), sys.argv[2]))
sys.stdin.read()
"""


def isolated() -> None:
    """Runs this program again with a network, a /dev/shm and a list of processes of its own."""
    if os.getpid() != 1:
        spaces = "--map-root-user", "--net", "--mount", "--pid", "--fork", "--mount-proc"
        os.execvp("unshare", ["unshare", *spaces, "--kill-child", sys.executable, *sys.argv])
    os.environ["PATH"] += ":/usr/sbin:/sbin"
    _run("mount -t tmpfs tmpfs /dev/shm", "ip link set lo up")
    _run(
        "ip link add hub type bridge",
        f"ip address add {_SUBNET}.1/24 dev hub",
        "ip link set hub up",
    )


class Node:
    def __init__(self, number: int, variables: dict[str, str]) -> None:
        self._port, address = f"port{number}", f"{_SUBNET}.{number}"
        script = (
            "echo && read plugged && ip link set lo up && "
            f'ip address add {address}/24 dev eth0 && ip link set eth0 up && exec "$@"'
        )
        program = sys.executable, "-uPc", _NODE, variables["RAY_ADDRESS"], address
        self._process = subprocess.Popen(
            ["unshare", "--net", "sh", "-c", script, "node", *program, str(_OBJECT_STORE_BYTES)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | variables,
            text=True,
        )
        self._process.stdout.readline()  # the namespace exists
        _run(
            f"ip link add {self._port} type veth peer name eth0 netns {self._process.pid}",
            f"ip link set {self._port} master hub up",
        )
        print(file=self._process.stdin, flush=True)
        self.id = next(line for line in self._process.stdout if "joined as" in line).split()[-1]

    @contextmanager
    def cut_off(self) -> Iterator[None]:
        """Its packets vanish in both directions, and its processes live on."""
        _run(f"ip link set {self._port} nomaster")
        try:
            yield
        finally:
            _run(f"ip link set {self._port} master hub")

    def kill(self) -> None:
        first = psutil.Process(self._process.pid)
        processes = [first, *first.children(recursive=True)]
        for action in (psutil.Process.suspend, psutil.Process.kill):
            for process in processes:
                with suppress(psutil.NoSuchProcess):
                    action(process)
        self._process.wait()


class Cluster:
    """Its head takes no hosts. All of it ends with the program, whose namespaces it is in."""

    def __init__(self, home: Path) -> None:
        (home / "ray_bootstrap_config.yaml").write_text("{}")  # or it asks metadata servers
        self.variables = {
            "HOME": str(home),
            "RAY_ADDRESS": f"{_SUBNET}.1:{_PORT}",
            "RAY_AUTH_TOKEN": secrets.token_hex(16),
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "nowhere",  # a head reports that it does not report
            "RAY_worker_niceness": "0",
        }
        self.nodes: dict[str, Node] = {}
        self._numbers = itertools.count(2)
        options = {
            "node-ip-address": f"{_SUBNET}.1",
            "port": _PORT,
            "num-cpus": 0,
            "include-dashboard": False,
            "object-store-memory": _OBJECT_STORE_BYTES,
            "temp-dir": home,
        }
        start = [Path(sys.executable).with_name("ray"), "start", "--head"]
        start += [f"--{name}={value}" for name, value in options.items()]
        subprocess.run(
            start, env=os.environ | self.variables, stdout=subprocess.DEVNULL, check=True
        )

    def add_node(self) -> None:
        node = Node(next(self._numbers), self.variables)
        self.nodes[node.id] = node


def _run(*commands: str) -> None:
    for command in commands:
        subprocess.run(command.split(), check=True)
