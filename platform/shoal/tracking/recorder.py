"""Sends the coordinator's events to the journal, the in-memory history and the console."""

from contextlib import suppress
from typing import Self

from shoal.errors import LeaseLost, ShoalError
from shoal.tracking.console import Console
from shoal.tracking.events import Event, HostsAssigned, Notice, StateChanged
from shoal.tracking.history import History
from shoal.tracking.journal import JournalWriter
from shoal_dashboards.replays import describe_difference


class Recorder:
    """Records events. As a context manager, it also records an error that ends the block."""

    def __init__(self, journal: JournalWriter, history: History, console: Console) -> None:
        self._journal, self.history, self._console = journal, history, console

    def record(self, *events: Event) -> None:
        """Never touches storage, nor waits for `flush`. Call it from one thread only."""
        for entry in map(self._journal.add, events):
            known = len(differences := self.history.replays.differences)
            self.history.apply(entry)
            self._console.show(entry)
            self.record(*(Notice(describe_difference(new)) for new in differences[known:]))

    def flush(self) -> None:
        """Stores all that was recorded before the call. Any thread may call it, and call again."""
        self._journal.flush()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if error is None:
            self.flush()
            return
        detail = str(error) if isinstance(error, ShoalError | OSError) else repr(error)
        stopped = isinstance(error, KeyboardInterrupt)
        outcome = StateChanged("stopped") if stopped else StateChanged("failed", detail)
        self.record(HostsAssigned([]), outcome)
        with suppress(OSError, LeaseLost):  # they must not hide the first error
            self.flush()
