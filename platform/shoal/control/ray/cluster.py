"""Joins a Ray cluster, or starts a private one on this machine."""

import logging
import os
import secrets
import signal
import subprocess
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
import ray

from shoal import patching
from shoal.control.ray import internals
from shoal.control.ray.address import cannot_join
from shoal.control.ray.local_node import OBJECT_STORE_BYTES, LocalNode
from shoal.control.ray.placement import host_resources
from shoal.errors import JobError
from shoal.job.schema import Job
from shoal.planning.hardware import machine_bytes

CORE = "shoal-core"  # a private cluster's CPUs count its hosts, so its cores need another name
_QUIET: dict[str, Any] = {"log_to_driver": False, "logging_level": logging.ERROR}
_TASK_BYTES = 1 << 30
_HOST_BYTES = 2 << 30  # an actor, its fork server, and a worker with a small model


@contextmanager
def connected(job: Job, address: str | None) -> Iterator[dict[str, str]]:
    """Connects to Ray for the block, and yields the environment variables that workers need."""
    if ray.is_initialized():
        yield {}
    elif address:
        with internals.without_error_printing(), _joined(address):
            yield {}
    else:
        with private_cluster(private_hosts(job)) as cluster:
            _check_capacity(job)
            yield cluster.worker_variables


@contextmanager
def _joined(address: str) -> Iterator[None]:
    try:
        _init(address=address)
    except (OSError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
        ray.shutdown()
        raise cannot_join(address, error) from None
    try:
        yield
    finally:
        ray.shutdown()


class PrivateCluster:
    """A Ray cluster that listens on loopback, has its own token, and contacts nothing outside."""

    def __init__(self, home: str) -> None:
        # A head that lacks this file asks the clouds' metadata servers where it runs.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        self.home, self.worker_variables = home, {"HOME": str(Path.home())}
        self.nodes: list[LocalNode] = []
        self._variables = {
            "HOME": home,
            "PYTHONUSERBASE": os.environ.get("PYTHONUSERBASE", str(Path.home() / ".local")),
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_worker_niceness": "0",
            **internals.LOOPBACK_VARIABLES,
        }

    def start_head(self, cpus: int) -> None:
        with (
            patching.environment(self._variables),
            internals.loopback_only(),
            internals.detached_processes(),
            internals.without_optional_services(),
        ):
            internals.forget_auth_token()
            _init(
                address="local",
                num_cpus=cpus,
                resources={CORE: usable_cores()},
                include_dashboard=False,
                object_store_memory=OBJECT_STORE_BYTES,
                **internals.loopback_head_options(self.home),
            )

    def client_variables(self) -> dict[str, str]:
        """Returns the environment variables with which another process can join."""
        return self._variables | {"RAY_ADDRESS": ray.get_runtime_context().gcs_address}

    def add_node(self) -> LocalNode:
        node = LocalNode(ray.get_runtime_context().gcs_address, os.environ | self._variables)
        self.nodes.append(node)
        return node


@contextmanager
def private_cluster(cpus: int) -> Iterator[PrivateCluster]:
    """Starts a head with `cpus` CPUs. Its processes and files are gone after the block."""
    started: set[psutil.Process] = set()
    # Under /tmp, because Ray's sockets go in there and a socket's path must be short.
    scratch = tempfile.TemporaryDirectory(prefix="shoal-", dir="/tmp", ignore_cleanup_errors=True)
    # Ray's metrics would otherwise go to loopback by way of the environment's web proxy.
    direct = f"127.0.0.1,{os.environ.get('no_grpc_proxy') or os.environ.get('no_proxy', '')}"
    with (
        scratch as home,
        patching.environment({"no_grpc_proxy": direct.rstrip(",")}),
        internals.without_error_printing(),
    ):
        cluster = PrivateCluster(home)
        try:
            cluster.start_head(cpus)
            started = {p for p in psutil.Process().children() if home in _command_line(p)}
            with _cleanup_on_kill(started, home):
                yield cluster
        finally:
            for node in cluster.nodes:
                node.kill()
            _shut_down(started)
            internals.forget_auth_token()


def private_hosts(job: Job) -> int:
    """Returns how many hosts a private cluster gets: the job's maximum, if memory allows."""
    sizes, per_slice = [stage.cluster.slices for stage in job.stages], job.cluster.hosts_per_slice
    room = machine_bytes() // _HOST_BYTES // per_slice
    spare = job.cluster.spare_slices
    return per_slice * max(max(size.min, min(size.max + spare, room)) for size in sizes)


def idle_accelerators(job: Job) -> Iterator[str]:
    """Gives a notice if the job trains on CPUs only by default, where Ray has better devices."""
    if "accelerator" not in job.cluster.model_fields_set:
        for kind in sorted({"GPU", "TPU"} & ray.cluster_resources().keys()):
            yield (
                f"cluster.accelerator is cpu by default, so this run uses none of the cluster's "
                f"{kind}s; set it to {kind.lower()}, or to cpu if that is what you want"
            )


def usable_cores() -> int:
    return min(internals.cpus_of_container(), psutil.virtual_memory().total // _TASK_BYTES) or 1


def _init(**options: Any) -> None:
    # Ray makes SIGTERM end the process at once, but a run must save first.
    on_main_thread = threading.current_thread() is threading.main_thread()
    handler = signal.getsignal(signal.SIGTERM)
    with (
        internals.without_uv_hook(),
        # Otherwise a call to a dead host waits a second or two for the cause of death.
        patching.environment({"RAY_timeout_ms_task_wait_for_death_info": "0"}),
    ):
        ray.init(**options, **_QUIET)
    if on_main_thread and handler is not None:
        signal.signal(signal.SIGTERM, handler)


def _check_capacity(job: Job) -> None:
    """Refuses a job that this machine cannot hold, since no node will join a private cluster."""
    hosts = max(stage.cluster.slices.min for stage in job.stages) * job.cluster.hosts_per_slice
    for resource, each in host_resources(job.cluster).items():
        if (found := ray.cluster_resources().get(resource, 0)) < each * hosts:
            raise JobError(
                f"cluster.accelerator = {job.cluster.accelerator!r}: {hosts} hosts need "
                f"{each * hosts:g} {resource}, and this machine has {found:g}; "
                "ask for less, or give a cluster's --address"
            )


def _command_line(process: psutil.Process) -> str:
    with suppress(psutil.Error):
        return " ".join(process.cmdline())
    return ""


def _with_descendants(started: set[psutil.Process]) -> set[psutil.Process]:
    processes = set(started)
    for process in started:
        with suppress(psutil.NoSuchProcess):
            processes.update(process.children(recursive=True))
    return processes


@contextmanager
def _cleanup_on_kill(started: set[psutil.Process], home: str) -> Iterator[None]:
    """Ends Ray's agents and deletes its files if this process is killed during the block.

    The agents would otherwise outlive it by a minute.
    """
    pids = [
        str(process.pid)
        for process in _with_descendants(started)
        if "agent" in _command_line(process).lower()
    ]
    script = 'read never; kill -KILL "$@"; sleep 1; rm -rf "$0"'
    quiet: dict[str, Any] = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(
        ["sh", "-c", script, home, *pids], stdin=subprocess.PIPE, start_new_session=True, **quiet
    ) as cleaner:
        try:
            yield
        finally:
            cleaner.kill()


def _shut_down(started: set[psutil.Process]) -> None:
    """Shuts Ray down, and kills its grandchildren, which would linger for some seconds."""
    processes = _with_descendants(started)
    ray.shutdown()
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(processes, timeout=5)
