"""A run's status and metrics, computed by replaying its journal."""

from collections.abc import Iterable
from copy import deepcopy
from dataclasses import InitVar, dataclass, field
from typing import Any

from shoal.storage.paths import AnyPath
from shoal.tracking import events, summaries
from shoal.tracking.journal import Entry, read_journal
from shoal.tracking.replay_check import Replays
from shoal.tracking.step_times import StepTimes


@dataclass
class History:
    """Its fields are stored in summaries, so a change to them needs a new `summaries.FORMAT`."""

    entries: InitVar[Iterable[Entry]] = ()
    launch: events.Launched | None = None
    state: events.RunState = "starting"
    detail: str = ""
    stage: str | None = None
    step: int = 0
    checkpoints: list[int] = field(default_factory=list)
    hosts: list[dict[str, Any]] = field(default_factory=list)
    incidents: list[events.Incident] = field(default_factory=list)
    cordoned: list[dict[str, str]] = field(default_factory=list)
    stragglers: list[dict[str, str]] = field(default_factory=list)
    replays: Replays = field(default_factory=Replays)
    latest: dict[str, events.Number] = field(default_factory=dict)  # each metric's last value
    latest_number: int = 0
    latest_time: float = 0.0
    step_times: StepTimes = field(default_factory=StepTimes)
    _wall_time: float = 0.0

    def __post_init__(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            self.apply(entry)

    def apply(self, entry: Entry) -> None:
        number, time, event = entry
        # Each launch has its own clock, and that of an earlier release could be set back.
        if 0 < self.latest_time < time and not isinstance(event, events.Launched):
            self._wall_time += time - self.latest_time
        self.latest_number, self.latest_time = number, time
        self.replays.apply(event)
        match event:
            case events.Stepped():
                self.step, self.stage = event.step, event.stage
                self.step_times.add(event.step, event.values["step_time_s"])
                self.latest |= event.values
            case events.Launched() as launch:
                self.launch, self.state, self.detail, self.hosts = launch, "starting", "", []
                self.step, self.stragglers = launch.restore_step, []
                earlier = [step for step in self.checkpoints if step < self.step]
                self.checkpoints = [*earlier, self.step] if self.step else []
                self.step_times.go_to(self.step)
                self.step_times.keep_exact(self.checkpoints)
            case events.StateChanged(state, detail):
                self.state, self.detail = state, detail
            case events.HostsAssigned(hosts):
                self.hosts = hosts
            case events.StageStarted(stage):
                self.stage = stage
            case events.Measured(values=values):
                self.latest |= values
            case events.Committed(_, kept):
                self.checkpoints = kept
                self.step_times.keep_exact(kept)
            case events.Incident() as incident:
                self.incidents[incident.number - 1 :] = [incident]
            case events.Cordoned(nodes):
                self.cordoned = nodes
            case events.Straggling(nodes):
                self.stragglers = nodes

    def copy(self) -> "History":
        # Incidents never change, and there may be thousands.
        return deepcopy(self, {id(self.incidents): list(self.incidents)})

    def has_ended(self, launch: int) -> bool:
        return bool(self.launch and self.launch.launch == launch and self.state in events.ENDED)

    @property
    def total_steps(self) -> int:
        return sum(stage["steps"] for stage in self.launch.stages) if self.launch else 0

    @property
    def goodput(self) -> float:
        """The fraction of wall time, over all launches, spent on steps that were not lost."""
        return min(1.0, self.step_times.total_s / self._wall_time) if self._wall_time else 0.0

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
            "incidents": [vars(i) | {"phases_s": dict(i.phases_s)} for i in self.incidents],
            "cordoned": self.cordoned,
            "stragglers": self.stragglers,
            "replays": {"compared": self.replays.compared, "differences": self.replays.differences},
        }


def history_summaries(journal: AnyPath) -> summaries.Summaries[History]:
    return summaries.Summaries(journal, "history", History)


def load_history(journal: AnyPath) -> History:
    """Reads the newest summary and the entries after it. If those are many, it stores another."""
    stored = history_summaries(journal)
    history = stored.newest() or History()
    summarized = history.latest_number
    for entry in read_journal(journal, summarized):
        history.apply(entry)
    if history.latest_number - summarized > 2 * summaries.EVERY:
        stored.store(history)
    return history


def metric_rows(entries: Iterable[Entry]) -> list[dict[str, Any]]:
    """Returns one row for each step, in order. A replayed step has its last pass's values."""
    rows: list[dict[str, Any]] = []
    for entry in entries:
        update_rows(rows, entry.event)
    return rows


def update_rows(rows: list[dict[str, Any]], event: events.Event) -> None:
    def drop_after(step: int) -> None:
        while rows and rows[-1]["step"] > step:
            rows.pop()

    match event:
        case events.Stepped(step, stage, values):
            drop_after(step - 1)
            rows.append({"step": step, "stage": stage} | values)
        case events.Launched(restore_step=step):
            drop_after(step)
        case events.Measured(step, _, values) if rows and rows[-1]["step"] == step:
            rows[-1] |= values
