"""A run's status and metrics, computed by replaying its journal."""

import math
from array import array
from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

from shoal.tracking import events
from shoal.tracking.journal import Entry
from shoal.tracking.replay_check import Replays


class History:
    def __init__(self, entries: Iterable[Entry] = ()) -> None:
        self.launch: events.Launched | None = None
        self.state: events.RunState = "starting"
        self.detail = ""
        self.stage: str | None = None
        self.step = 0
        self.checkpoints: list[int] = []
        self.hosts: list[dict[str, Any]] = []
        self.incidents: list[events.Incident] = []
        self.cordoned: list[dict[str, str]] = []
        self.replays = Replays()
        self.latest: dict[str, float] = {}  # each metric's last value
        self.latest_time = 0.0
        self._step_times = array("d")
        self._wall_time = 0.0
        for entry in entries:
            self.apply(entry)

    def apply(self, entry: Entry) -> None:
        if not isinstance(entry.event, events.Launched):
            self._wall_time += entry.time - self.latest_time if self.latest_time else 0
        self.latest_time = entry.time
        self.replays.apply(entry.event)
        match entry.event:
            case events.Launched() as launch:
                self.launch, self.state, self.detail, self.hosts = launch, "starting", "", []
                self.step = launch.restore_step
                del self._step_times[self.step :]
                self._step_times.extend([0.0] * (self.step - len(self._step_times)))  # start_from
                earlier = [step for step in self.checkpoints if step < self.step]
                self.checkpoints = [*earlier, self.step] if self.step else []
            case events.StateChanged(state, detail):
                self.state, self.detail = state, detail
            case events.HostsAssigned(hosts):
                self.hosts = hosts
            case events.StageStarted(stage):
                self.stage = stage
            case events.Stepped(step, stage, values):
                self.step, self.stage = step, stage
                del self._step_times[step - 1 :]
                self._step_times.append(values["step_time_s"])
                self.latest |= values
            case events.Measured(values=values):
                self.latest |= values
            case events.Committed(_, kept):
                self.checkpoints = kept
            case events.Incident(number) as incident:
                self.incidents[number - 1 :] = [incident]
            case events.Cordoned(nodes):
                self.cordoned = nodes

    def has_ended(self, launch: int) -> bool:
        return bool(self.launch and self.launch.launch == launch and self.state in events.ENDED)

    @property
    def total_steps(self) -> int:
        return sum(stage["steps"] for stage in self.launch.stages) if self.launch else 0

    @property
    def goodput(self) -> float:
        """The fraction of wall time, over all launches, spent on steps that were not lost."""
        return min(1.0, math.fsum(self._step_times) / self._wall_time) if self._wall_time else 0.0

    def status(self) -> dict[str, Any]:
        return {
            "name": self.launch.job["name"] if self.launch else None,
            "state": self.state,
            "detail": self.detail,
            "stage": self.stage,
            "step": self.step,
            "total_steps": self.total_steps,
            "committed_step": max(self.checkpoints, default=0),
            "checkpoints": self.checkpoints,
            "goodput": round(self.goodput, 4),
            "hosts": self.hosts,
            "incidents": [asdict(incident) for incident in self.incidents],
            "cordoned": self.cordoned,
            "replays": {"compared": self.replays.compared, "differences": self.replays.differences},
        }


def metric_rows(entries: Iterable[Entry]) -> list[dict[str, Any]]:
    """Returns one row for each step, in order. A replayed step has its last pass's values."""
    rows: list[dict[str, Any]] = []

    def drop_after(step: int) -> None:
        while rows and rows[-1]["step"] > step:
            rows.pop()

    for entry in entries:
        match entry.event:
            case events.Launched(restore_step=step):
                drop_after(step)
            case events.Stepped(step, stage, values):
                drop_after(step - 1)
                rows.append({"step": step, "stage": stage} | values)
            case events.Measured(step, _, values) if rows and rows[-1]["step"] == step:
                rows[-1] |= values
    return rows
