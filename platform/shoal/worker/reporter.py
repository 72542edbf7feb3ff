"""Reports steps as the devices finish them, so that the loop never waits for a step's metrics."""

import math
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from statistics import median_low
from typing import Self

import jax

from shoal.tracking.events import Stepped, Tabulated
from shoal.trainer import CountsFlops, Metrics, tokens_per_step
from shoal.worker.channel import Channel
from shoal.worker.compiled_stage import CompiledStage

_STEPS_AHEAD = 1  # enough to keep the devices busy; more would only delay a stop


class StepReporter:
    def __init__(self, stage: CompiledStage, channel: Channel, peak_flops: float | None) -> None:
        self._spec, self._devices, self._channel = stage.spec, stage.layout.devices, channel
        self._stage, self._batches, self._peak_flops = stage.stage, stage.batches, peak_flops
        self._thread = ThreadPoolExecutor(1)
        self._pending: deque[Future[None]] = deque()
        self._finished_at = 0.0
        self._step_times: deque[float] = deque(maxlen=5)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._thread.shutdown(wait=False)  # after an error, a step under way may never end

    @property
    def step_s(self) -> float:
        """The time of a typical recent step. Call `drain` first."""
        return median_low(self._step_times)

    def add(
        self, step: int, metrics: Metrics, started_at: float, after: Callable[[], None] | None
    ) -> None:
        """The step is reported once it has finished and `after` has returned."""
        scalars = {name: value for name, value in metrics.items() if value.ndim != 2}
        scalars["data_wait_s"] = self._batches.waited_s
        self._pending.append(self._thread.submit(self._report, step, scalars, started_at, after))
        self.drain(_STEPS_AHEAD)

    def tabulate(self, step: int, metrics: Metrics) -> None:
        for name, value in metrics.items():
            if value.ndim == 2 and jax.process_index() == 0:
                self._channel.send(Tabulated(step, name, jax.device_get(value).tolist()))

    def drain(self, leave: int = 0) -> None:
        while len(self._pending) > leave:
            self._pending.popleft().result()

    def _report(
        self, step: int, metrics: Metrics, started_at: float, after: Callable[[], None] | None
    ) -> None:
        values = {name: float(value) for name, value in jax.device_get(metrics).items()}
        previous, self._finished_at = self._finished_at, time.perf_counter()
        seconds, data = self._finished_at - max(started_at, previous), self._spec.data
        self._step_times.append(seconds)
        if after:
            after()
        if jax.process_index() != 0:
            return
        values |= {
            "step_time_s": seconds,
            "tokens_per_s": tokens_per_step(data, self._stage) / seconds,
            "devices": self._devices,
        }
        if isinstance(self._stage, CountsFlops):
            rate = values["flops_per_s"] = self._stage.flops_per_step / seconds
            values |= {"mfu": rate / self._peak_flops} if self._peak_flops else {}
        if not math.isfinite(values.get("loss", 0) + values.get("grad_norm", 0)):
            values["skipped"] = 1
        self._channel.send(Stepped(step, self._spec.name, values))
