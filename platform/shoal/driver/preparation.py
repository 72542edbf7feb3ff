"""Prepares large sources on the Ray cluster, under the run's lease, before a launch is recorded."""

import math
import time
from collections.abc import Mapping
from typing import Self

from shoal.driver.preflight import CheckedJob
from shoal.errors import JobError, RunFailed
from shoal.rundir import preparation, requests
from shoal.rundir.directory import RunDirectory
from shoal.rundir.lease import Lease
from shoal.storage.progress import describe
from shoal.tracking.console import Console
from shoal.tracking.history import History

_SYNC_S = 1.0


class Stopped(Exception):
    """`shoal stop` came while data was being prepared."""


class Preparation:
    """As a context manager, it keeps `shoal status` true."""

    def __init__(
        self, checked: CheckedJob, lease: Lease, console: Console, history: History
    ) -> None:
        self._checked, self._lease, self._console = checked, lease, console
        self._directory, self._is_new_run = RunDirectory(checked.job.run_dir), not history.launch
        self._synced_at, self._source, self._began = -math.inf, "", 0.0

    def __enter__(self) -> Self:
        self._report("starting", "preparing data")
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if isinstance(error, JobError | RunFailed) and self._is_new_run:
            self._report("failed", str(error))
        elif isinstance(error, JobError | RunFailed):  # the last launch's state outlasts a refusal
            self._directory.preparation.unlink(missing_ok=True)

    def run(self, variables: Mapping[str, str]) -> None:
        from shoal.control.ray.tasks import RayTasks  # imports Ray

        tasks = RayTasks(variables, self._checked.import_root, self._poll, self._console.warn)
        for source in self._checked.sources.unprepared:
            self._source, self._began = source.about, time.monotonic()
            self._console.say(f"Preparing {source.about} in {source.cache.location}")
            source.cache.publish()
            source.build(tasks)

    def _poll(self, done: float) -> None:
        if time.monotonic() - self._synced_at < _SYNC_S:
            return
        self._synced_at = time.monotonic()
        self._lease.check()
        self._report("starting", f"preparing {self._source}: {describe(done, self._began)}")
        received = requests.receive(self._directory.requests, self._lease.number)
        if any(request.get("stop") for request in received):
            raise Stopped

    def _report(self, state: str, detail: str) -> None:
        day = str(self._checked.specs[0].data.chat_date)
        progress = preparation.Progress(self._lease.number, state, detail, day)
        preparation.write(self._directory.preparation, progress)
