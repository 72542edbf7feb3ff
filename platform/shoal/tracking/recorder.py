"""Sends the coordinator's events to the journal, the in-memory history and the console."""

import threading
from collections import deque
from contextlib import suppress
from typing import Self

from shoal.errors import LeaseLost, ShoalError, StoppedUnrecorded
from shoal.tracking import summaries
from shoal.tracking.console import Console
from shoal.tracking.events import Event, HostsAssigned, Notice, StateChanged
from shoal.tracking.health import Health
from shoal.tracking.history import History, history_summaries
from shoal.tracking.journal import Entry, JournalWriter, read_journal
from shoal_dashboards.replays import describe_difference


class Recorder:
    """Records events. As a context manager, it also records an error that ends the block."""

    def __init__(self, journal: JournalWriter, history: History, console: Console) -> None:
        self._journal, self.history, self._console = journal, history, console
        self._health = Health(history)
        # `flush` keeps a history of its own to summarize, so `record` shares only a queue with it.
        self._stored = history.copy()
        self._unstored: deque[Entry] = deque()
        self._flushing = threading.Lock()

    def record(self, *events: Event) -> None:
        """Never touches storage, nor waits for `flush`. Call it from one thread only."""
        for entry in map(self._journal.add, events):
            self._unstored.append(entry)
            known = len(differences := self.history.replays.differences)
            self.history.apply(entry)
            self._console.show(entry)
            self.record(*(Notice(describe_difference(new)) for new in differences[known:]))
            self.record(*map(Notice, self._health.warnings(entry.event)))

    def flush(self) -> None:
        """Stores all that was recorded before the call. Any thread may call it, and call again."""
        with self._flushing:
            last, before = self._journal.flush(), self._stored.latest_number
            while self._unstored and self._unstored[0].number <= last:
                self._fill_gap(self._unstored[0].number)
                self._stored.apply(self._unstored.popleft())
            if self._stored.latest_number // summaries.EVERY > before // summaries.EVERY:
                history_summaries(self._journal.folder).store(self._stored)

    def _fill_gap(self, number: int) -> None:
        """The last coordinator may have written more after this one read the history."""
        if number > (known := self._stored.latest_number) + 1:
            for entry in read_journal(self._journal.folder, known):
                if entry.number >= number:
                    return
                self._stored.apply(entry)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if error is None:
            self.flush()
            return
        if isinstance(error, StoppedUnrecorded):
            return
        detail = str(error) if isinstance(error, ShoalError | OSError) else repr(error)
        stopped = isinstance(error, KeyboardInterrupt)
        outcome = StateChanged("stopped") if stopped else StateChanged("failed", detail)
        self.record(HostsAssigned([]), outcome)
        with suppress(OSError, LeaseLost):  # they must not hide the first error
            self.flush()
