"""Measures a rank's own speed. All ranks wait for the slowest, so their step times are the same."""

import time
from collections import deque
from collections.abc import Callable

import jax
import numpy as np

from shoal.worker.protocol import Pace

_WINDOW_STEPS = 10
_PROBE_EVERY_STEPS, _PROBES, _TRIES = 50, 3, 5


class PaceMeter:
    """A figure is the best of its window, so only a host that is steadily slow stands out."""

    def __init__(self, drain: Callable[[], None]) -> None:
        self._drain, self._steps = drain, 0
        self._inputs: deque[float] = deque(maxlen=_WINDOW_STEPS)
        self._probes: deque[float] = deque(maxlen=_PROBES)

    def after_step(self, input_s: float) -> Pace | None:
        self._steps += 1
        self._inputs.append(input_s)
        if self._steps % _WINDOW_STEPS or jax.process_count() == 1:
            return None
        if self._steps % _PROBE_EVERY_STEPS == 0:
            self._drain()
            self._probes.append(max(map(_probe, jax.local_devices())))
        return Pace(min(self._inputs), min(self._probes) if len(self._probes) == _PROBES else None)


@jax.jit
def _square(matrix: jax.Array) -> jax.Array:
    return matrix @ matrix


def _probe(device: jax.Device) -> float:
    """Times a matmul, which shows a device that is throttled or shared."""
    size = 256 if device.platform == "cpu" else 2048
    matrix, best_s = jax.device_put(np.ones((size, size), np.float32), device), float("inf")
    for _ in range(_TRIES):
        began = time.perf_counter()
        _square(matrix).block_until_ready()
        best_s = min(best_s, time.perf_counter() - began)
    return best_s
