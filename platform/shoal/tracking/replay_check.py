"""Compares the loss of each replayed step with its first pass, to detect silent corruption."""

import math
from dataclasses import dataclass, field
from typing import Any

from shoal.tracking import events

# Off the CPU, reductions vary from run to run, and routing amplifies that with each step.
_DRIFT_PER_STEP, _MAX_DRIFT = 1e-3, 2e-2
# A replay starts at a snapshot, which is recent, or at a checkpoint. This many first passes are
# kept from after each of the last two checkpoints, and twice as many up to the latest step.
_WINDOW = 512


@dataclass
class Replays:
    compared: int = 0
    differences: list[dict[str, Any]] = field(default_factory=list)
    # The devices and the loss, by step.
    _passes: dict[int, tuple[events.Number, events.Number]] = field(default_factory=dict)
    _checkpoints: list[int] = field(default_factory=lambda: [0])
    _setting: list[Any] = field(default_factory=list)
    _memory: dict[str, str] = field(default_factory=dict)  # by stage and mesh
    _exact: bool = True
    _step: int = 0
    _highest: int = 0
    _consecutive: int = 0

    def apply(self, event: events.Event) -> None:
        match event:
            case events.Stepped():
                if "devices" in (values := event.values) and "loss" in values:
                    self._compare(event.step, values["devices"], values["loss"])
            case events.Launched(job=job, stages=stages, restore_step=step):
                # Another learning rate, mesh or host type legitimately changes the losses.
                if (setting := [event.run_id, stages, job["cluster"]]) != self._setting:
                    self._passes = {}
                self._setting, self._exact = setting, job["cluster"]["accelerator"] == "cpu"
                self._checkpoints = [*(s for s in self._checkpoints if s < step), step][-2:]
            case events.StageStarted(stage, mesh, memory=memory):
                if self._memory.get(key := f"{stage} {mesh}", memory) != memory:
                    self._passes = {}  # so does a memory setting
                self._memory[key] = memory
            case events.Committed(_, kept):  # a damaged checkpoint sends the run back one more
                self._checkpoints = kept[-2:]

    def _compare(self, step: int, devices: float, loss: float) -> None:
        self._consecutive = self._consecutive + 1 if step == self._step + 1 else 1
        self._step = step
        if step > self._highest:
            self._highest, self._passes[step] = step, (devices, loss)
            if len(self._passes) > 6 * _WINDOW:
                self._forget()
            return
        first_devices, first = self._passes.get(step, (None, math.nan))
        if devices == first_devices:
            self.compared += 1
            drift = 0 if self._exact else min(_MAX_DRIFT, _DRIFT_PER_STEP * self._consecutive)
            if math.isclose(loss, first, rel_tol=drift) or (math.isnan(loss) and math.isnan(first)):
                return
            self.differences.append({"step": step, "first": repr(first), "again": repr(loss)})
        # The passes have diverged, or may have unseen, so later steps cannot be compared.
        self._passes = {s: p for s, p in self._passes.items() if s < step} | {step: (devices, loss)}
        self._highest = step

    def _forget(self) -> None:
        starts = (*self._checkpoints, self._step - 2 * _WINDOW, self._step - _WINDOW)
        wanted = (step for start in starts for step in range(start + 1, start + _WINDOW + 1))
        self._passes = {step: self._passes[step] for step in wanted if step in self._passes}
