"""Logs a journal as MLflow runs: a parent with the whole curve, and a nested run for each stage.

MLflow can neither delete a point nor change a param. So a step's first pass is the one it shows,
and since a point's time comes from the journal, sending it again changes nothing.
"""

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import yaml
from mlflow.entities import LifecycleStage, Metric, Param, RunTag, ViewType

from shoal.job.overrides import dotted_values
from shoal.tracking import events
from shoal.tracking.history import History
from shoal.tracking.journal import Entry
from shoal.tracking.mlflow import provenance
from shoal.tracking.mlflow.artifacts import Uploads
from shoal.tracking.mlflow.store import Store
from shoal.tracking.report import Timeline
from shoal_dashboards.replays import describe_difference

_ID, _STAGE, _SENT = "shoal.run_id", "shoal.stage", "shoal.journal_sent"
_NAME, _PARENT = "shoal.name_key", "mlflow.parentRunId"
_STATUS = {"finished": "FINISHED", "failed": "FAILED", "stopped": "KILLED"}
_MAX_POINTS, _MAX_PARAMS, _MAX_KEY, _MAX_VALUE = 1000, 100, 240, 6000
_NO_PARAMS = ("stages", "data_root")
_MAX_QUEUED_POINTS = 20_000
_MAX_REPORT_ROWS = 4000
_MAX_LISTED = 500  # incidents, and replayed steps; Databricks allows a run 1,600 tags


@dataclass
class _Remote:
    """A local copy of what MLflow has stored for one run."""

    id: str
    name: str
    status: str
    params: dict[str, str]
    tags: dict[str, str]


@dataclass
class Cursor:
    """All that the mirror needs of the entries so far. It is stored as a summary."""

    timeline: Timeline = field(default_factory=lambda: Timeline(_MAX_REPORT_ROWS))
    started: dict[str, events.StageStarted] = field(default_factory=dict)
    highest: dict[str, int] = field(default_factory=dict)  # each metric's highest step

    @property
    def latest_number(self) -> int:
        return self.timeline.history.latest_number

    @property
    def latest_time(self) -> float:
        return self.timeline.history.latest_time


class MlflowRuns:
    """The MLflow runs that `launch` belongs to. Creating it asks MLflow what it has already."""

    def __init__(self, uri: str, launch: events.Launched, uploads: Uploads) -> None:
        self._store, self._launch, self._uploads = Store(uri), launch, uploads
        self._mlflow, self._last_step = self._store.client, sum(s["steps"] for s in launch.stages)
        self._stride = self._store.stride(self._last_step)
        self._runs: dict[str | None, _Remote] = {}  # by stage; None is the parent
        with self._store.lock():
            self._experiment, notice = self._store.experiment(launch.job["tracking"]["experiment"])
            self._find_runs()
        self.notices = [notice] if notice else []
        if self._stride > 1:
            self.notices.append(
                f"Databricks limits a run's metrics, so it gets one step in {self._stride}; "
                "shoal metrics has them all"
            )
        self.sent = int(self._runs[None].tags.get(_SENT, 0)) if None in self._runs else 0
        self.cursor = Cursor()  # any cursor up to `sent` may take its place
        # These are not yet sent.
        self._launches: list[events.Launched] = []
        self._artifacts: dict[tuple[str | None, str], str] = {}  # by stage and name
        self._points: list[tuple[str | None, Metric]] = []

    @property
    def is_full(self) -> bool:
        """Whether it is time for `send_queued`, before more entries are applied."""
        return len(self._points) >= _MAX_QUEUED_POINTS

    def apply(self, entry: Entry) -> None:
        self.cursor.timeline.apply(entry)
        launch = self._history.launch
        if not launch or launch.run_id != self._launch.run_id:
            self.cursor.started, self.cursor.highest = {}, {}
            return
        match entry.event:
            case events.Stepped(step, stage, values) | events.Measured(step, stage, values):
                self._queue(entry, step, stage, values, self._stride)
            # A copy of the run directory may have moved `sent` past this launch.
            case events.Launched() if entry.number > self.sent or launch == self._launch:
                self._launches.append(launch)
            case events.StageStarted(stage) as started:
                self.cursor.started.setdefault(stage, started)
            case events.Profiled(stage, text) if entry.number > self.sent:
                self._artifacts[stage, "memory-profile.txt"] = text
            case events.Incident(over=True) as incident:
                self._queue(entry, incident.number, None, _incident_metrics(incident))
            case events.Committed(step):
                self._queue(entry, step, None, {"goodput": self._history.goodput}, self._stride)

    def send_queued(self) -> None:
        """Sends what has been applied, idempotently."""
        with self._store.lock():
            self._send_runs()
        self._send_points()
        while self._artifacts:
            (stage, name), text = self._artifacts.popitem()
            self.attach(stage, name, text)

    def send(self, abandoned: bool) -> None:
        """Brings MLflow up to date, statuses too. `abandoned` means that no event will follow."""
        self.send_queued()
        history = self._history
        status = _STATUS.get(history.state, "KILLED" if abandoned else "RUNNING")
        for spec in self._launch.stages:
            if run := self._runs.get(spec["name"]):
                done = history.step >= spec["first_step"] + spec["steps"] - 1
                self._set_status(run, "FINISHED" if done else status)
        self._set_status(self._runs[None], status)

    def attach(self, stage: str | None, name: str, text: str) -> None:
        """Queues a text artifact for a stage's run, or else the parent. That run must exist."""
        self._uploads.add(self._mlflow, self._runs[stage].id, name, text)

    def _queue(
        self,
        entry: Entry,
        step: int,
        stage: str | None,
        values: Mapping[str, float],
        stride: int = 1,
    ) -> None:
        highest, stride = self.cursor.highest, 1 if step == self._last_step else stride
        for name, value in values.items():
            if step // stride > highest.get(name, -1) // stride:
                highest[name] = step
                if entry.number > self.sent:
                    point = Metric(_key(name), value, round(entry.time * 1000), step)
                    self._points.append((stage, point))

    def _send_runs(self) -> None:
        launch = self._launch
        if None not in self._runs:
            self._create(None, provenance.names_to_try(launch), {_ID: launch.run_id})
        parent = self._runs[None]
        for stage in [stage for stage in self.cursor.started if stage not in self._runs]:
            tags = {_ID: launch.run_id, _STAGE: stage, _PARENT: parent.id}
            self._create(stage, [stage, f"{parent.name} / {stage}"], tags)

        while self._launches:
            earlier = self._launches[0]
            self._log_params(parent, earlier.job | {"model": earlier.model})
            text = yaml.safe_dump(earlier.job, sort_keys=False, allow_unicode=True)
            code = {_key(key): value for key, value in provenance.code_tags(earlier).items()}
            self._set_tags(parent, {"shoal.run_dir": earlier.job["run_dir"]} | code)
            if inputs := provenance.datasets(earlier.stages):
                self._mlflow.log_inputs(parent.id, inputs)
            self._artifacts[None, f"launch-{earlier.launch}/job.yaml"] = text
            self._launches.pop(0)
        for spec in launch.stages:
            if started := self.cursor.started.get(spec["name"]):
                sizes = {k: getattr(started, k) for k in ("parameters", "trainable_parameters")}
                self._log_params(self._runs[spec["name"]], spec | sizes)

    def _send_points(self) -> None:
        by_run = defaultdict(list)
        for stage, point in self._points:
            for owner in {None, stage}:
                by_run[self._runs[owner].id].append(point)
        for run_id, points in by_run.items():
            for batch in _batches(points, _MAX_POINTS):
                self._mlflow.log_batch(run_id, metrics=batch)
        sent = max(self.sent, self.cursor.latest_number)
        self._set_tags(self._runs[None], _summary(self._history) | {_SENT: str(sent)})
        self.sent, self._points = sent, []

    def _find_runs(self) -> None:
        """Runs that somebody has deleted are made again, with all their points."""
        ours, deleted = f"tags.`{_ID}` = '{self._launch.run_id}'", set()
        found = self._mlflow.search_runs([self._experiment], ours, ViewType.ALL)
        parent_id = None
        for run in sorted(found, key=lambda run: _STAGE in run.data.tags):  # parents first
            info, tags = run.info, run.data.tags
            if _STAGE in tags and tags.get(_PARENT) != parent_id:
                continue
            if info.lifecycle_stage == LifecycleStage.DELETED:
                deleted.add(tags.get(_STAGE))
                continue
            remote = _Remote(info.run_id, info.run_name or "", info.status, run.data.params, tags)
            self._runs[tags.get(_STAGE)] = remote
            parent_id = self._runs[None].id
        if parent_id and deleted - self._runs.keys():
            self._set_tags(self._runs[None], {_SENT: "0"})

    def _create(self, stage: str | None, names: list[str], tags: dict[str, str]) -> None:
        name = next((name for name in names[:-1] if not self._is_taken(name)), names[-1])
        tags = tags | {_NAME: _name_key(name)}
        run = self._mlflow.create_run(self._experiment, tags=tags, run_name=name)
        self._runs[stage] = _Remote(run.info.run_id, name, run.info.status, {}, tags)

    def _is_taken(self, name: str) -> bool:
        found = f"tags.`{_NAME}` = '{_name_key(name)}'"
        return bool(self._mlflow.search_runs([self._experiment], found, max_results=1))

    def _log_params(self, run: _Remote, settings: Mapping[str, Any]) -> None:
        """Logs new settings as params, and changed ones as tags named `latest.<key>`."""
        shown = {name: value for name, value in settings.items() if name not in _NO_PARAMS}
        flat = {_key(key): _value(str(value)) for key, value in dotted_values(shown)}
        new = [Param(key, value) for key, value in flat.items() if key not in run.params]
        for batch in _batches(new, _MAX_PARAMS):
            self._mlflow.log_batch(run.id, params=batch)
        run.params = flat | run.params
        changed = {k for k in flat if flat[k] != run.params[k] or f"latest.{k}" in run.tags}
        self._set_tags(run, {f"latest.{key}": flat[key] for key in changed})

    def _set_tags(self, run: _Remote, tags: Mapping[str, str]) -> None:
        changed = [RunTag(k, _value(v)) for k, v in tags.items() if run.tags.get(k) != v]
        for batch in _batches(changed, _MAX_PARAMS):
            self._mlflow.log_batch(run.id, tags=batch)
        run.tags |= tags

    def _set_status(self, run: _Remote, status: str) -> None:
        if status == run.status:
            return
        if status == "RUNNING":
            self._mlflow.update_run(run.id, status)
        else:
            self._mlflow.set_terminated(run.id, status)
        run.status = status

    @property
    def _history(self) -> History:
        return self.cursor.timeline.history


def _name_key(name: str) -> str:
    """Runs are searched by this, since MLflow's filters cannot quote every name."""
    return hashlib.sha256(name.encode()).hexdigest()[:16]


def _incident_metrics(incident: events.Incident) -> dict[str, float]:
    values = {name: getattr(incident, name) for name in ("step", "steps_lost", "downtime_s")}
    values |= {f"phase/{phase}_s": seconds for phase, seconds in incident.phases_s.items()}
    return {f"incident/{name}": value for name, value in values.items()}


def _summary(history: History) -> dict[str, str]:
    incidents = history.incidents[:_MAX_LISTED]
    tags = {f"shoal.incident.{i.number}": f"{i.category}: {i.cause}" for i in incidents}
    for number, difference in enumerate(history.replays.differences[:_MAX_LISTED], 1):
        tags[f"shoal.replay_difference.{number}"] = describe_difference(difference)
    return tags | {"shoal.goodput": f"{history.goodput:.3f}"}


def _value(text: str) -> str:
    """A message may quote a file's name that is not UTF-8, which no store takes."""
    return text[:_MAX_VALUE].encode(errors="replace").decode()


@cache
def _key(name: str) -> str:
    """Returns a valid MLflow key: few characters are allowed, and nothing like `..` or `//`."""
    parts = re.sub(r"[^\w./ -]", "_", name)[:_MAX_KEY].split("/")
    return "/".join(part.strip(".") or "_" for part in parts)


def _batches(items: list[Any], size: int) -> Iterator[list[Any]]:
    return (items[start : start + size] for start in range(0, len(items), size))
