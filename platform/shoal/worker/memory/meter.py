"""Measures this host's memory. Device figures are in bytes, for its fullest device."""

import ctypes
import os
import resource
import sys
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress

import jax
import psutil

from shoal.job.cluster import Cluster
from shoal.parallel.memory_spaces import shard_bytes
from shoal.planning.hardware import Capacity, capacity, machine_bytes
from shoal.worker.peers import Peers


class Meter:
    """Samples the memory in use, and tracks its peak over one stage."""

    def __init__(self) -> None:
        self._earlier_peak, self._peak = _reading()["peak"], 0

    def sample(self) -> dict[str, int]:
        # The system's peak covers the process's life. It is this stage's only if it has risen.
        reading = _reading()
        risen = reading["peak"] if reading["peak"] > self._earlier_peak else 0
        self._peak = max(self._peak, reading.pop("in_use"), risen)
        return reading | {"peak": self._peak} | _driver_reading()


def as_metrics(hosts: Sequence[dict[str, int]], by_host: bool) -> dict[str, float]:
    """Returns the worst of all hosts' samples, and on request each one's."""
    worst = {
        name: (min if name == "largest_free_block" else max)(host.get(name, size) for host in hosts)
        for name, size in hosts[0].items()
    }
    each = enumerate(hosts if by_host and len(hosts) > 1 else ())
    worst |= {f"host_{rank}/{name}": size for rank, host in each for name, size in host.items()}
    return {f"memory/{name}_bytes": size for name, size in worst.items()}


def smallest_capacity(cluster: Cluster, node: str, peers: Peers) -> Capacity:
    """Returns the job's figures, else the smallest host's. Hosts on a machine share its memory."""
    given, stats = capacity(cluster), jax.local_devices()[0].memory_stats() or {}

    def smallest(hosts: list[tuple[str, int, int]]) -> Capacity:
        sharing = Counter(name for name, _, _ in hosts)
        host = min(total // sharing[name] for name, total, _ in hosts)
        devices = [size for size in (given.device, *(limit for _, _, limit in hosts)) if size]
        return Capacity(min(devices, default=None), given.host or host)

    return Capacity(*peers.reduce([node, machine_bytes(), stats.get("bytes_limit", 0)], smallest))


def release_freed() -> None:
    """glibc would keep what the compiler has freed, hundreds of megabytes, for the whole run."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def _reading() -> dict[str, int]:
    rss = psutil.Process().memory_info().rss
    stats = [found for device in jax.local_devices() if (found := device.memory_stats())]
    if not stats:  # a CPU device keeps none: its memory is the process's
        unit = 1 if sys.platform == "darwin" else 1024
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
        return {"active": _live_bytes(), "in_use": rss, "peak": peak, "host_rss": rss}
    found = max(stats, key=lambda device: device["bytes_in_use"])
    # A TPU counts its programs' temporaries as reserved, and a GPU its allocator's arena as a pool.
    in_use = found["bytes_in_use"] + found.get("bytes_reserved", 0)
    reading = {
        "active": found["bytes_in_use"],
        "in_use": in_use,
        "peak": found["peak_bytes_in_use"] + found.get("peak_bytes_reserved", 0),
        "reserved": found.get("pool_bytes", in_use),
        "host_rss": rss,
    }
    free = found.get("largest_free_block_bytes", 0)
    return reading | ({"largest_free_block": free} if free > 0 else {})


def _live_bytes() -> int:
    """A shard that has been looked at is a live array too, so count each buffer once."""
    device = jax.local_devices()[0]
    shards = [
        shard.data
        for array in jax.live_arrays()
        if not array.is_deleted() and not jax.dtypes.issubdtype(array.dtype, jax.dtypes.extended)
        for shard in array.addressable_shards
        if shard.device == device
    ]
    buffers = {shard.unsafe_buffer_pointer(): shard for shard in shards}
    return shard_bytes(list(buffers.values()), on_host=False)


def _driver_reading() -> dict[str, int]:
    """Returns NVIDIA's own figure, which includes what CUDA and NCCL hold."""
    if jax.default_backend() != "gpu":
        return {}
    with suppress(Exception):  # a cross-check must not stop training
        return {"driver": driver_bytes()}
    return {}


def driver_bytes() -> int:
    import pynvml

    pynvml.nvmlInit()
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").replace(",", " ").split()
    handles = [
        pynvml.nvmlDeviceGetHandleByIndex(int(name))
        if name.isdigit()
        else pynvml.nvmlDeviceGetHandleByUUID(name)
        for name in visible or map(str, range(pynvml.nvmlDeviceGetCount()))
    ]
    return max(pynvml.nvmlDeviceGetMemoryInfo(handle).used for handle in handles)
