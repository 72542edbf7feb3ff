"""`shoal drill`: runs a job on a private cluster, kills a node, and later adds a new one."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from shoal.driver.launch import Launch
from shoal.errors import JobError, ShoalError
from shoal.job.schema import Job
from shoal.sdk.runs import Run, finish
from shoal.tracking.console import Console

_STEPS_WITHOUT_NODE = 20


def drill(job: Job, fresh: bool) -> Run:
    if job.cluster.accelerator != "cpu":
        raise JobError(
            f"cluster.accelerator = {job.cluster.accelerator!r}: a drill's nodes are processes "
            "of this machine; set it to cpu"
        )
    return finish(Launch(job, None, fresh, _cluster_with_faults))


@contextmanager
def _cluster_with_faults(job: Job) -> Iterator[dict[str, str]]:
    from shoal.control.ray.cluster import private_cluster, private_hosts

    hosts, over, console = private_hosts(job), threading.Event(), Console()
    with private_cluster(cpus=hosts - 1) as cluster:
        node, run = cluster.add_node(), Run(job.run_dir)

        def wait_for(condition: Callable[[dict[str, Any]], object]) -> dict[str, Any]:
            while not condition(status := run.status()):
                if over.wait(0.2):
                    raise ShoalError("the run ended before the drill did; give it more steps")
            return status

        def is_at_risk(now: dict[str, Any]) -> bool:
            on_node = node.id in (host["node_id"] for host in now["hosts"])
            return on_node and now["state"] == "running" and now["step"] > now["committed_step"] > 0

        def inject_faults() -> None:
            try:
                step = wait_for(is_at_risk)["step"] + _STEPS_WITHOUT_NODE
                console.say("Drill: killing a node, with no notice", "bold magenta")
                node.kill()
                wait_for(lambda now: now["state"] == "waiting" or now["step"] >= step)
                console.say("Drill: starting a new node", "bold magenta")
                cluster.add_node()
            except ShoalError as error:
                console.warn(str(error))

        injector = threading.Thread(target=inject_faults)
        injector.start()
        try:
            yield cluster.worker_variables
        finally:
            over.set()
            injector.join()
