"""Compares the loss of each replayed step with its first pass, to detect silent corruption."""

import math
from typing import Any

from shoal.tracking import events

# Off the CPU, reductions vary from run to run, and routing amplifies that with each step.
_DRIFT_PER_STEP, _MAX_DRIFT = 1e-3, 2e-2


class Replays:
    def __init__(self) -> None:
        self.compared = 0
        self.differences: list[dict[str, Any]] = []
        self._passes: dict[int, tuple[float, float]] = {}  # devices and loss, by step
        self._setting: object = None
        self._memory: dict[tuple[str, str], str] = {}
        self._exact = True
        self._step = self._consecutive = 0

    def apply(self, event: events.Event) -> None:
        match event:
            case events.Launched(job=job, stages=stages):
                # Another learning rate, mesh or host type legitimately changes the losses.
                if (setting := (event.run_id, stages, job["cluster"])) != self._setting:
                    self._passes = {}
                self._setting, self._exact = setting, job["cluster"]["accelerator"] == "cpu"
            case events.StageStarted(stage, mesh, memory=memory):
                if self._memory.get((stage, mesh), memory) != memory:  # so does a memory setting
                    self._passes = {}
                self._memory[stage, mesh] = memory
            case events.Stepped(step, _, {"devices": devices, "loss": loss}):
                self._compare(step, devices, loss)
            case events.Committed(_, kept):  # a damaged checkpoint sends the run back one more
                self._passes = {s: p for s, p in self._passes.items() if s > min(kept[-2:])}

    def _compare(self, step: int, devices: float, loss: float) -> None:
        self._consecutive = self._consecutive + 1 if step == self._step + 1 else 1
        self._step = step
        first_devices, first = self._passes.setdefault(step, this := (devices, loss))
        if self._passes[step] is this:
            return
        if devices == first_devices:
            self.compared += 1
            drift = 0 if self._exact else min(_MAX_DRIFT, _DRIFT_PER_STEP * self._consecutive)
            if math.isclose(loss, first, rel_tol=drift) or (math.isnan(loss) and math.isnan(first)):
                return
            self.differences.append({"step": step, "first": repr(first), "again": repr(loss)})
        # The passes have diverged, so later steps cannot be compared.
        self._passes = {s: p for s, p in self._passes.items() if s < step} | {step: this}
