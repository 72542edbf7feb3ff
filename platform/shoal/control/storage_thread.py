"""The coordinator's work on the run directory, on a thread of its own so that it never waits."""

import queue
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from shoal.checkpoint import commits, frozen
from shoal.control.policy import messages
from shoal.errors import first_line
from shoal.rundir import requests
from shoal.rundir.directory import RunDirectory
from shoal.rundir.lease import Lease
from shoal.storage import bucket, paths
from shoal.tracking.recorder import Recorder

_SYNC_S = 0.2
_BUCKET_SYNC_S = 1.0  # requests are slow, and paid for
_STUCK_S = 10.0  # a network file system blocks rather than fails


class StorageThread:
    """Does its tasks in order, and tries each again for as long as the storage fails."""

    def __init__(
        self, directory: RunDirectory, lease: Lease, recorder: Recorder, wake: Callable[[], None]
    ) -> None:
        self._directory, self._lease, self._recorder, self._wake = directory, lease, recorder, wake
        self._tasks: deque[Callable[[], None]] = deque()
        self._has_tasks = threading.Event()
        self._results: queue.SimpleQueue[messages.Observation | Exception] = queue.SimpleQueue()
        self._failure: str | None = None
        self._told: str | None = None
        self._round_began_at = time.monotonic()
        self._closing = self._deleting = False
        self._pruner = ThreadPoolExecutor(1)  # deleting terabytes must not hold up a commit
        self._pruning_below = 0
        self._thread = threading.Thread(target=self._work, name="storage", daemon=True)
        self._thread.start()

    def fence(self, launch: messages.Launch) -> None:
        """The workers start meanwhile, but save nothing until it is written."""
        self._submit(partial(self._fence, launch.generation, launch.restore_step))

    def commit(self, commit: messages.Commit) -> None:
        self._submit(partial(self._commit, commit))

    def commit_now(self, commit: messages.Commit) -> None:
        """Commits on the caller's thread, and tries only once."""
        self._recorder.flush()  # metrics first: the steps up to a checkpoint never run again
        self._lease.check()
        commits.commit(self._directory.checkpoints, commit.step, commit.manifests)

    def prune(self, kept: tuple[int, ...]) -> None:
        self._submit(partial(self._prune, kept))

    def observe(self) -> list[messages.Observation]:
        """Returns what has happened. Raises `LeaseLost` if another coordinator has taken over."""
        found: list[messages.Observation] = []
        if bool(failure := self.failure) != bool(self._told):
            found.append(messages.StorageChanged(failure))
            self._told = failure
        while not self._results.empty():
            if isinstance(result := self._results.get(), Exception):
                raise result
            found.append(result)
        return found

    @property
    def failure(self) -> str | None:
        is_stuck = not self._deleting and time.monotonic() - self._round_began_at > _STUCK_S
        return self._failure or (f"no answer for {_STUCK_S:.0f} s" if is_stuck else None)

    def excuse_pause(self) -> None:
        """The whole process was stalled, which says nothing about the storage."""
        self._round_began_at = time.monotonic()

    def finish(self) -> None:
        """Has the thread end once its tasks are done and the journal is flushed."""
        self._submit(self._finish)

    def is_done(self, timeout_s: float) -> bool:
        self._thread.join(timeout_s)
        return not self._thread.is_alive()

    def abandon(self) -> None:
        self._closing = True
        self._has_tasks.set()

    def _submit(self, task: Callable[[], None]) -> None:
        self._tasks.append(task)
        self._has_tasks.set()

    def _work(self) -> None:
        try:
            with bucket.on_outage(self._on_bucket_outage):
                while not self._closing:
                    self._round()
                    self._has_tasks.wait(_BUCKET_SYNC_S if self._directory.in_bucket else _SYNC_S)
        except Exception as error:
            self._results.put(error)
            self._wake()

    def _round(self) -> None:
        self._has_tasks.clear()
        self._round_began_at, failure = time.monotonic(), None
        # Requests are read even while nothing can be written.
        for work in (self._write, self._read_requests):
            try:
                work()
            except OSError as error:
                failure = failure or error.strerror or first_line(error)
        self._round_began_at, self._failure = time.monotonic(), failure

    def _write(self) -> None:
        self._lease.check()
        while self._tasks and not self._closing:
            self._tasks[0]()
            self._tasks.popleft()
        if not self._closing:
            self._recorder.flush()

    def _read_requests(self) -> None:
        for request in requests.receive(self._directory.requests, self._lease.number):
            self._results.put(_as_observation(request))

    def _on_bucket_outage(self, reason: str) -> None:
        self._failure = reason

    def _fence(self, generation: int, restore_step: int) -> None:
        # Each first save that was cut short may have left a part. They are listed before the fence
        # checks the lease, so that a coordinator that was paused lists none of its successor's.
        orphans = [] if restore_step else [*frozen.stored_parts(self._directory.checkpoints)]
        if restore_step < self._pruning_below:  # steps being deleted will be saved again
            self._await_deletions()
        self._lease.fence(generation)
        self._pruner.submit(commits.delete, orphans)

    def _commit(self, commit: messages.Commit) -> None:
        self.commit_now(commit)
        self._results.put(messages.CommitWritten(commit.step))
        self._wake()

    def _prune(self, kept: tuple[int, ...]) -> None:
        self._recorder.flush()  # or the journal would list checkpoints that are gone
        checkpoints = self._directory.checkpoints
        self._pruner.submit(commits.delete, commits.withdraw(checkpoints, kept))
        self._pruner.submit(lambda: commits.delete(commits.unused_parts(checkpoints, kept)))
        if not self._pruning_below:
            self._pruner.submit(paths.remove_tree, self._directory.initial_weights)
        self._pruning_below = max(kept)

    def _finish(self) -> None:
        self._recorder.flush()
        self._await_deletions()
        self.abandon()

    def _await_deletions(self) -> None:
        self._deleting = True  # that takes long on storage that works
        self._pruner.submit(int).result()
        self._round_began_at, self._deleting = time.monotonic(), False


def _as_observation(request: dict[str, Any]) -> messages.Request:
    match request:
        case {"resize": slices}:
            return messages.ResizeRequested(slices)
        case {"uncordon": node_id}:
            return messages.UncordonRequested(node_id)
    return messages.StopRequested()
