"""Joins a Ray cluster, or starts a private one. Uses Ray's private API."""

import logging
import os
import secrets
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import psutil
import ray
from ray._private import ray_constants, services
from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]

from shoal.control.ray.address import cannot_join
from shoal.control.ray.local_node import OBJECT_STORE_BYTES, LocalNode
from shoal.control.ray.placement import host_resources
from shoal.errors import JobError
from shoal.job.schema import Job

_QUIET: dict[str, Any] = {"log_to_driver": False, "logging_level": logging.ERROR}
_HOST_BYTES = 2 << 30  # an actor, its fork server, and a worker with a small model


@contextmanager
def connected(job: Job, address: str | None) -> Iterator[dict[str, str]]:
    """Yields the environment variables that workers on this cluster need."""
    if ray.is_initialized():
        yield {}
    elif address:
        with _hushed(), _joined(address):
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
    """On loopback, behind a token of its own, and contacting nothing."""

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
            ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0",  # loopback, and no public DNS look-up
        }

    def start_head(self, cpus: int) -> None:
        # A signal to our process group must leave Ray up until the run has saved. Only on Linux
        # do Ray's processes die with this one wherever they are.
        apart = partial(services.ConsolePopen, start_new_session=sys.platform == "linux")
        with (
            mock.patch.dict(os.environ, self._variables),
            mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
            mock.patch.object(services, "ConsolePopen", apart),
        ):
            AuthenticationTokenLoader.instance().reset_cache()
            _init(
                address="local",
                num_cpus=cpus,
                include_dashboard=False,
                object_store_memory=OBJECT_STORE_BYTES,
                _node_ip_address="127.0.0.1",
                _temp_dir=self.home,
            )

    def client_variables(self) -> dict[str, str]:
        """The environment in which another process can join."""
        return self._variables | {"RAY_ADDRESS": ray.get_runtime_context().gcs_address}

    def add_node(self) -> LocalNode:
        node = LocalNode(ray.get_runtime_context().gcs_address, os.environ | self._variables)
        self.nodes.append(node)
        return node


@contextmanager
def private_cluster(cpus: int) -> Iterator[PrivateCluster]:
    started: set[psutil.Process] = set()
    # Under /tmp, because Ray's sockets go in there and a socket's path must be short.
    scratch = tempfile.TemporaryDirectory(prefix="shoal-", dir="/tmp", ignore_cleanup_errors=True)
    # Ray's metrics would otherwise go to loopback by way of the environment's web proxy.
    direct = f"127.0.0.1,{os.environ.get('no_grpc_proxy') or os.environ.get('no_proxy', '')}"
    with scratch as home, mock.patch.dict(os.environ, no_grpc_proxy=direct.rstrip(",")), _hushed():
        cluster = PrivateCluster(home)
        try:
            cluster.start_head(cpus)
            started = {p for p in psutil.Process().children() if home in _title(p)}
            with _swept_up_after_a_kill(started, home):
                yield cluster
        finally:
            for node in cluster.nodes:
                node.kill()
            _shut_down(started)
            AuthenticationTokenLoader.instance().reset_cache()


def private_hosts(job: Job) -> int:
    """A job written for a large elastic cluster gets what this machine's memory has room for."""
    sizes, per_slice = [stage.cluster.slices for stage in job.stages], job.cluster.hosts_per_slice
    room = psutil.virtual_memory().total // _HOST_BYTES // per_slice
    return per_slice * max(max(size.min, min(size.max, room)) for size in sizes)


def _hushed() -> AbstractContextManager[object]:
    """Ray prints a paragraph about each dead node, whatever its logging is set to."""
    return mock.patch.object(ray._private.worker, "print_to_stdstream", return_value=None)


def _init(**options: Any) -> None:
    # Ray makes SIGTERM end the process at once, but a run must save first.
    on_main_thread = threading.current_thread() is threading.main_thread()
    handler = signal.getsignal(signal.SIGTERM)
    with (
        mock.patch.object(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False),
        # Or a call to a dead host fails only after a second or two of waiting to learn why.
        mock.patch.dict(os.environ, RAY_timeout_ms_task_wait_for_death_info="0"),
    ):
        ray.init(**options, **_QUIET)
    if on_main_thread and handler is not None:
        signal.signal(signal.SIGTERM, handler)


def _check_capacity(job: Job) -> None:
    """No node will ever join a private cluster, so waiting for one would be for ever."""
    hosts = max(stage.cluster.slices.min for stage in job.stages) * job.cluster.hosts_per_slice
    for resource, each in host_resources(job.cluster).items():
        if (found := ray.cluster_resources().get(resource, 0)) < each * hosts:
            raise JobError(
                f"cluster.accelerator = {job.cluster.accelerator!r}: {hosts} hosts need "
                f"{each * hosts:g} {resource}, and this machine has {found:g}; "
                "ask for less, or give a cluster's --address"
            )


def _title(process: psutil.Process) -> str:
    with suppress(psutil.Error):
        return " ".join(process.cmdline())
    return ""


def _family(started: set[psutil.Process]) -> set[psutil.Process]:
    family = set(started)
    for process in started:
        with suppress(psutil.NoSuchProcess):
            family.update(process.children(recursive=True))
    return family


@contextmanager
def _swept_up_after_a_kill(started: set[psutil.Process], home: str) -> Iterator[None]:
    """If this process is killed, Ray's agents would outlive it by a minute, and its files stay."""
    pids = [str(process.pid) for process in _family(started) if "agent" in _title(process).lower()]
    script = 'read never; kill -KILL "$@"; sleep 1; rm -rf "$0"'
    quiet: dict[str, Any] = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(
        ["sh", "-c", script, home, *pids], stdin=subprocess.PIPE, start_new_session=True, **quiet
    ) as sweeper:
        try:
            yield
        finally:
            sweeper.kill()


def _shut_down(started: set[psutil.Process]) -> None:
    """Ray ends its own children, but theirs would linger for some seconds."""
    family = _family(started)
    ray.shutdown()
    for process in family:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(family, timeout=5)
