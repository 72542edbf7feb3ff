"""One more Ray node on this machine, which stands in for a machine that comes and goes.

`ray start --address` will not do: it works only in the mode that asks a public DNS server for
this machine's address.
"""

import json
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress

import psutil

from shoal.errors import ShoalError

OBJECT_STORE_BYTES = 100 << 20  # only messages pass through Ray
_JOINED = "joined as "


class LocalNode:
    """It ends with this process at the latest."""

    def __init__(self, address: str, environment: Mapping[str, str], **resources: float) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-u", "-m", __name__, address, json.dumps(resources)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=environment,
            text=True,
            start_new_session=True,
        )
        said = ""
        for said in self._process.stdout or ():
            if said.startswith(_JOINED):
                self.id = said.removeprefix(_JOINED).strip()
                return
        raise ShoalError(f"a local Ray node did not start: {said.strip()}")

    def processes(self) -> list[psutil.Process]:
        if self._process.poll() is not None:
            return []
        first = psutil.Process(self._process.pid)
        return [first, *first.children(recursive=True)]

    def kill(self) -> None:
        """As a power cut would: no process sees another one go."""
        processes = self.processes()
        for action in (psutil.Process.suspend, psutil.Process.kill):
            for process in processes:
                with suppress(psutil.NoSuchProcess):
                    action(process)
        with self._process:
            pass


def _serve(address: str, resources: dict[str, float]) -> None:
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    settings = RayParams(
        gcs_address=address,
        node_ip_address="127.0.0.1",
        num_cpus=int(resources.pop("CPU", 1)),
        num_gpus=int(resources.pop("GPU", 0)),
        resources=resources,
        object_store_memory=OBJECT_STORE_BYTES,
        dashboard_agent_listen_port=0,
        min_worker_port=0,
        max_worker_port=0,
    )
    node = Node(settings, head=False)
    print(f"{_JOINED}{node.node_id}")
    sys.stdin.read()


if __name__ == "__main__":
    _serve(sys.argv[1], json.loads(sys.argv[2]))
