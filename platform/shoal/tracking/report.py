"""Collects the data for a run's HTML report from its journal."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from shoal.tracking import events
from shoal.tracking.history import History, update_rows
from shoal.tracking.journal import Entry
from shoal_dashboards.report import data
from shoal_dashboards.report.data import ReportData


def report_data(entries: Iterable[Entry], status: dict[str, Any] | None = None) -> ReportData:
    """Reads the journal once. Without `status`, the report shows the journal's own."""
    timeline = Timeline()
    for entry in entries:
        timeline.apply(entry)
    return timeline.report_data(status)


@dataclass
class Timeline:
    """Tracks a run's metrics, when things happened, and what its wall time was spent on."""

    max_rows: int | None = None  # beyond so many steps, it keeps an even sample of them
    history: History = field(default_factory=History)
    _rows: list[dict[str, Any]] = field(default_factory=list)
    _now: float = 0.0  # the seconds since the first entry
    _stages: dict[str, events.StageStarted] = field(default_factory=dict)
    _tables: dict[str, dict[str, Any]] = field(default_factory=dict)
    _host_counts: list[tuple[float, int]] = field(default_factory=list)
    _incident_times: dict[int, float] = field(default_factory=dict)
    _seconds: dict[str, float] = field(default_factory=dict)  # without the steps
    _step_seconds: float = 0.0
    _phase: str = data.STARTING

    def apply(self, entry: Entry) -> None:
        event, activity = entry.event, self._activity()
        # A launch's clock may be behind that of the one before.
        elapsed_s = max(0.0, entry.time - (self.history.latest_time or entry.time))
        now = self._now + elapsed_s
        if not isinstance(event, events.Launched):  # time between launches is not counted
            self._seconds[activity] = self._seconds.get(activity, 0) + elapsed_s
        match event:
            case events.Stepped(values=values):
                self._seconds[activity] -= values["step_time_s"]
                self._step_seconds += values["step_time_s"]
                self._phase = data.BETWEEN
            case events.Launched():
                self._host_counts.append((self._now, 0))
                self._phase = data.STARTING
            case events.HostsAssigned(hosts):
                self._host_counts.append((now, len(hosts)))
            case events.StageStarted(stage):
                self._stages[stage], self._phase = event, data.COMPILING
            case events.Tabulated(step, name, rows):
                self._tables[name] = {"step": step, "rows": rows}
            case events.Incident(number):
                self._incident_times.setdefault(number, now)
        self._now = now
        self.history.apply(entry)
        update_rows(self._rows, event)
        if self.max_rows and len(self._rows) > self.max_rows:
            self._rows = _sample(self._rows, self.max_rows // 2)

    def report_data(self, status: dict[str, Any] | None = None) -> ReportData:
        history, launch = self.history, self.history.launch
        return ReportData(
            status=status or history.status(),
            accelerator=launch.job["cluster"]["accelerator"] if launch else None,
            updated_at=history.latest_time,
            duration_s=self._now,
            metrics=self._rows,
            stages=launch.stages if launch else [],
            meshes=[
                {"stage": stage.stage, "axes": stage.mesh, "device_assignment": stage.geography}
                for stage in self._stages.values()
            ],
            tables=self._tables,
            incidents=[
                {"time": self._incident_times[i.number], "step": i.step, "cause": i.cause}
                for i in history.incidents
            ],
            host_counts=self._host_counts,
            seconds=self._seconds_by_activity(),
        )

    def _seconds_by_activity(self) -> dict[str, float]:
        counted_s = self.history.step_times.total_s
        steps = {data.COUNTED: counted_s, data.REPEATED: self._step_seconds - counted_s}
        seconds = self._seconds | steps
        return {name: seconds[name] for name in data.ACTIVITIES if seconds.get(name, 0) > 0.005}

    def _activity(self) -> str:
        if self.history.state == "waiting":
            return data.WAITING
        if (incidents := self.history.incidents) and not incidents[-1].over:
            return data.RESIZING if incidents[-1].category == "resize" else data.RECOVERING
        return self._phase


def _sample(rows: list[dict[str, Any]], count: int) -> list[dict[str, Any]]:
    """Keeps the first row, and the last of each kind in each span of steps.

    Rows with other metrics are of another kind, so that rare evaluations survive.
    """
    width = 1 << ((rows[-1]["step"] - rows[0]["step"]) // count).bit_length()
    while True:
        kept = {(row["step"] // width, row["stage"], *row): row for row in rows[1:]}
        if len(kept) < count or width > rows[-1]["step"]:
            return [rows[0], *sorted(kept.values(), key=lambda row: row["step"])]
        width *= 2
