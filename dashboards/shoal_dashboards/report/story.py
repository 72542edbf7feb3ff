"""What a report shows, gathered from a run's journal."""

from collections import defaultdict
from collections.abc import Iterable

from shoal.tracking import events
from shoal.tracking.history import History, metric_rows
from shoal.tracking.journal import Entry

COUNTED, REPEATED = "Steps that counted", "Steps trained again"
STARTING, COMPILING, BETWEEN = "Starting", "Compiling", "Evaluating, saving, changing stage"
WAITING, RECOVERING, RESIZING = "Waiting for slices", "Recovering", "Resizing"
ACTIVITIES = (COUNTED, REPEATED, BETWEEN, COMPILING, STARTING, WAITING, RECOVERING, RESIZING)


class Story:
    def __init__(self, entries: Iterable[Entry]) -> None:
        self.history = History()
        self.began = 0.0
        self.stages: dict[str, events.StageStarted] = {}
        self.tables: dict[str, events.Tabulated] = {}  # the latest of each name
        self.hosts: list[tuple[float, int]] = []  # seconds since the first launch, and how many
        self.incident_times: dict[int, float] = {}
        self._seconds: dict[str, float] = defaultdict(float)
        self._doing = STARTING
        self.rows = metric_rows(map(self._hear, entries))

    @property
    def seconds(self) -> dict[str, float]:
        """The coordinators' time, by what it went into."""
        counted = sum(row["step_time_s"] for row in self.rows)
        found = {**self._seconds, COUNTED: counted, REPEATED: self._seconds[REPEATED] - counted}
        return {name: found[name] for name in ACTIVITIES if found.get(name, 0) > 0.005}

    def _hear(self, entry: Entry) -> Entry:
        self.began = self.began or entry.time
        now, event = entry.time - self.began, entry.event
        if isinstance(event, events.Launched):
            self.hosts.append((max(0, self.history.latest_time - self.began), 0))
        else:
            self._seconds[self._activity()] += entry.time - self.history.latest_time
        match event:
            case events.Launched():
                self._doing = STARTING
            case events.HostsAssigned(hosts):
                self.hosts.append((now, len(hosts)))
            case events.StageStarted(stage):
                self.stages[stage], self._doing = event, COMPILING
            case events.Stepped(values=values):
                self._seconds[self._activity()] -= values["step_time_s"]
                self._seconds[REPEATED] += values["step_time_s"]
                self._doing = BETWEEN
            case events.Tabulated(name=name):
                self.tables[name] = event
            case events.Incident(number):
                self.incident_times.setdefault(number, now)
        self.history.apply(entry)
        return entry

    def _activity(self) -> str:
        if self.history.state == "waiting":
            return WAITING
        if (incidents := self.history.incidents) and not incidents[-1].over:
            return RESIZING if incidents[-1].category == "resize" else RECOVERING
        return self._doing
