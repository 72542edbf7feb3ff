"""Collects the data for a run's HTML report from its journal."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from shoal.tracking import events
from shoal.tracking.history import History, metric_rows
from shoal.tracking.journal import Entry
from shoal_dashboards.report import data
from shoal_dashboards.report.data import ReportData


def report_data(entries: Iterable[Entry], status: dict[str, Any] | None = None) -> ReportData:
    """Reads the journal once. Without `status`, the report shows the journal's own."""
    timeline = _Timeline()
    metrics = metric_rows(map(timeline.apply, entries))
    history, launch = timeline.history, timeline.history.launch
    return ReportData(
        status=status or history.status(),
        accelerator=launch.job["cluster"]["accelerator"] if launch else None,
        updated_at=history.latest_time,
        duration_s=history.latest_time - timeline.started_at,
        metrics=metrics,
        stages=launch.stages if launch else [],
        meshes=[
            {"stage": stage.stage, "axes": stage.mesh, "device_assignment": stage.geography}
            for stage in timeline.stages.values()
        ],
        tables=timeline.tables,
        incidents=[
            {"time": timeline.incident_times[i.number], "step": i.step, "cause": i.cause}
            for i in history.incidents
        ],
        host_counts=timeline.host_counts,
        seconds=timeline.seconds_by_activity(sum(row["step_time_s"] for row in metrics)),
    )


class _Timeline:
    """Tracks when things happened in a run, and what its wall time was spent on."""

    def __init__(self) -> None:
        self.history = History()
        self.started_at = 0.0
        self.stages: dict[str, events.StageStarted] = {}
        self.tables: dict[str, dict[str, Any]] = {}
        self.host_counts: list[tuple[float, int]] = []
        self.incident_times: dict[int, float] = {}
        self._seconds: dict[str, float] = defaultdict(float)  # without the steps
        self._step_seconds = 0.0
        self._phase = data.STARTING

    def apply(self, entry: Entry) -> Entry:
        self.started_at = self.started_at or entry.time
        now, event = entry.time - self.started_at, entry.event
        if not isinstance(event, events.Launched):  # time between launches is not counted
            self._seconds[self._activity()] += entry.time - self.history.latest_time
        match event:
            case events.Launched():
                self.host_counts.append((max(0, self.history.latest_time - self.started_at), 0))
                self._phase = data.STARTING
            case events.HostsAssigned(hosts):
                self.host_counts.append((now, len(hosts)))
            case events.StageStarted(stage):
                self.stages[stage], self._phase = event, data.COMPILING
            case events.Stepped(values=values):
                self._seconds[self._activity()] -= values["step_time_s"]
                self._step_seconds += values["step_time_s"]
                self._phase = data.BETWEEN
            case events.Tabulated(step, name, rows):
                self.tables[name] = {"step": step, "rows": rows}
            case events.Incident(number):
                self.incident_times.setdefault(number, now)
        self.history.apply(entry)
        return entry

    def seconds_by_activity(self, counted_s: float) -> dict[str, float]:
        steps = {data.COUNTED: counted_s, data.REPEATED: self._step_seconds - counted_s}
        seconds = self._seconds | steps
        return {name: seconds[name] for name in data.ACTIVITIES if seconds.get(name, 0) > 0.005}

    def _activity(self) -> str:
        if self.history.state == "waiting":
            return data.WAITING
        if (incidents := self.history.incidents) and not incidents[-1].over:
            return data.RESIZING if incidents[-1].category == "resize" else data.RECOVERING
        return self._phase
