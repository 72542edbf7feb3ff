"""The peak FLOP/s of a run's devices, which is the denominator of MFU."""

import os
import time
from functools import cache

import jax
import numpy as np

from shoal.job.cluster import Cluster
from shoal.planning.rates import bfloat16_tflops
from shoal.trainer import CountsFlops, Stage

_WORST_MFU = 0.005


def peak_flops(cluster: Cluster) -> float | None:
    """Returns the sum over all devices, or None for a kind of device that is not known."""
    if cluster.device_tflops is None and cluster.accelerator == "cpu":
        return host_flops() * jax.process_count()
    kind = jax.local_devices()[0].device_kind
    tflops = cluster.device_tflops or bfloat16_tflops(kind)
    return tflops and tflops * 1e12 * jax.device_count()


def slowest_step_s(stage: Stage, cluster: Cluster) -> float:
    """Returns a step's time at an MFU that any healthy run exceeds, or 0 if it is not known."""
    peak = peak_flops(cluster)
    return (
        stage.flops_per_step / (_WORST_MFU * peak) if peak and isinstance(stage, CountsFlops) else 0
    )


@cache
def host_flops() -> float:
    """Times a matmul, in CPU time so that a busy machine does not flatter the run."""
    matrix, best = np.ones((640, 640), np.float32), float("inf")
    for _ in range(4):
        began = time.process_time()
        matrix @ matrix
        best = min(best, time.process_time() - began)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return (cores or 1) * 2 * len(matrix) ** 3 / max(best, 1e-4)
