"""The memory of one stage, in bytes on one device; `host_rss_bytes` is the worker process's."""

import ctypes
import math
import resource
import sys
from typing import Any

import jax
import psutil

from shoal.worker.programs import Programs


class StageMemory:
    def __init__(self, programs: Programs) -> None:
        compiled = programs.step.memory_analysis()
        self._fixed = {
            "parameters": _device_bytes(programs.model),
            "optimizer_state": _device_bytes(programs.carry),
        } | ({"compiled_temporaries": compiled.temp_size_in_bytes} if compiled else {})
        self._earlier_peak = _in_use_and_peak()[1]
        self._peak = 0

    def sample(self) -> dict[str, float]:
        # The system's peak covers the process's life. It is this stage's only if it has risen.
        in_use, peak = _in_use_and_peak()
        self._peak = max(self._peak, in_use, peak if peak > self._earlier_peak else 0)
        measured = {"peak": self._peak, "host_rss": psutil.Process().memory_info().rss}
        return {f"memory/{name}_bytes": size for name, size in (self._fixed | measured).items()}


def release_freed() -> None:
    """glibc would keep what the compiler has freed, hundreds of megabytes, for the whole run."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def _in_use_and_peak() -> tuple[int, int]:
    """A CPU device keeps no statistics: its memory is the process's."""
    if stats := jax.local_devices()[0].memory_stats():
        return stats["bytes_in_use"], stats["peak_bytes_in_use"]
    unit = 1 if sys.platform == "darwin" else 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    return psutil.Process().memory_info().rss, peak


def _device_bytes(abstract: Any) -> int:
    arrays = jax.tree.leaves(abstract)
    return sum(math.prod(a.sharding.shard_shape(a.shape)) * a.dtype.itemsize for a in arrays)
