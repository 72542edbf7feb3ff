"""Joins the workers of a generation into one JAX program."""

import json
import os
import re
import socket
import time
from contextlib import suppress
from urllib.request import getproxies

import jax
import psutil

from shoal.errors import JobError
from shoal.job.cluster import Cluster
from shoal.worker.jax_internals import has_devices
from shoal.worker.peers import FOREVER_S
from shoal.worker.protocol import Assignment

_LOOPBACK = "127.0.0.1"
_PLATFORMS = {"cpu": "cpu", "gpu": "cuda,cpu", "tpu": "tpu,cpu"}
_PLACEMENT = re.compile(r"MEGASCALE_.*|TPU_(NAME|WORKER_ID|VISIBLE_CHIPS)|CUDA_VISIBLE_DEVICES")


def connect(assignment: Assignment) -> None:
    cluster = assignment.job.cluster
    os.environ |= assignment.environment
    if cluster.accelerator == "gpu":
        choose_gpu_allocator(cluster)
    placed = {name: value for name, value in os.environ.items() if _PLACEMENT.fullmatch(name)}
    with suppress(OSError):
        print(f"Rank {assignment.rank} on {assignment.node}, with {json.dumps(placed)}")
    jax.config.update("jax_platforms", _PLATFORMS[cluster.accelerator])
    # With JAX's own cache, one rank may load while the others compile, which deadlocks.
    jax.config.update("jax_enable_compilation_cache", False)
    if cluster.accelerator == "cpu":
        jax.config.update("jax_num_cpu_devices", cluster.devices_per_host)
    jax.config.update("jax_enable_preemption_service", True)
    first_node, _, port = assignment.rendezvous.rpartition(":")
    # Or gRPC would reach rank 0 through any web proxy that the environment names.
    os.environ["no_grpc_proxy"] = first_node = first_node.strip("[]")
    if assignment.rank:
        _await_listener(first_node, int(port))
    jax.distributed.initialize(
        coordinator_address=assignment.rendezvous,
        coordinator_bind_address=assignment.rendezvous,  # by default it listens everywhere
        num_processes=assignment.slices * cluster.hosts_per_slice,
        process_id=assignment.rank,
        cluster_detection_method="deactivate",
        initialization_timeout=FOREVER_S,
        heartbeat_timeout_seconds=FOREVER_S,
    )
    if cluster.accelerator == "cpu":
        from shoal.worker.gloo import use_gloo  # its private imports must not break other devices

        use_gloo(assignment.node)
    else:  # the host's CPU devices take no part, and so need no port
        jax.config.update("jax_cpu_collectives_implementation", None)
    # JAX silently falls back to the CPU where it sees no GPU.
    found = jax.local_device_count(), jax.default_backend()
    if found != (cluster.devices_per_host, cluster.accelerator):
        raise RuntimeError(
            f"cluster.devices_per_host = {cluster.devices_per_host} of {cluster.accelerator}, but "
            f"JAX finds {found[0]} of {found[1]} on {assignment.node}; check its driver and plug-in"
        )


def connect_alone(cluster: Cluster, devices: int) -> None:
    """Gives this one process all the devices of a job, for `shoal run --debug`."""
    os.environ |= cluster.env
    if not has_devices():
        if cluster.accelerator == "gpu":
            choose_gpu_allocator(cluster)
        jax.config.update("jax_platforms", _PLATFORMS[cluster.accelerator])
        jax.config.update("jax_num_cpu_devices", devices if cluster.accelerator == "cpu" else 1)
        if cluster.accelerator == "cpu" and devices > 1:
            _use_gloo_alone()
    found = 0
    with suppress(RuntimeError):  # there is no such backend
        found = jax.device_count() * (jax.default_backend() == cluster.accelerator)
    if found < devices:
        raise JobError(
            f"--debug needs the job's {devices} {cluster.accelerator.upper()} devices in this "
            f"process, and JAX has {found}; start it before JAX is first used, ask for fewer, "
            "or set cluster.accelerator=cpu"
        )


def _use_gloo_alone() -> None:
    """The workers' own collectives add in the workers' order, which keeps the losses equal."""
    from shoal.worker.gloo import use_gloo

    with socket.socket() as probe:
        probe.bind((_LOOPBACK, 0))
        address = f"{_LOOPBACK}:{probe.getsockname()[1]}"
    if getproxies().keys() & {"grpc", "http", "https"}:  # JAX warns of the variable otherwise
        os.environ["no_grpc_proxy"] = _LOOPBACK
    jax.config.update("jax_enable_preemption_service", False)
    jax.distributed.initialize(
        address,
        num_processes=1,
        process_id=0,
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
        heartbeat_timeout_seconds=FOREVER_S,
    )
    use_gloo(_LOOPBACK)


def choose_gpu_allocator(cluster: Cluster) -> None:
    """One arena, taken at once: an allocator that grows cannot join its free pieces."""
    settings: dict[str, tuple[object, object]] = {
        "XLA_PYTHON_CLIENT_ALLOCATOR": (cluster.gpu_allocator, "bfc"),
        "XLA_PYTHON_CLIENT_MEM_FRACTION": (cluster.gpu_memory_fraction, cluster.gpu_share),
        "XLA_PYTHON_CLIENT_PREALLOCATE": (None, "true"),
        # Offloads may by default have only 64 GiB of the host.
        "XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB": (None, psutil.virtual_memory().total >> 30),
    }
    if "XLA_CLIENT_MEM_FRACTION" in os.environ:  # its other name; JAX refuses both together
        os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = os.environ.pop("XLA_CLIENT_MEM_FRACTION")
    for name, (asked, default) in settings.items():
        os.environ[name] = str(asked or os.environ.get(name) or default)


def _await_listener(address: str, port: int) -> None:
    """JAX's own client would sleep for a second after a refusal."""
    pause_s = 0.002
    while True:
        with suppress(OSError), socket.create_connection((address, port)):
            return
        time.sleep(pause_s := min(0.5, 1.2 * pause_s))
