"""Where the coordinator's events go: into the journal, the running totals and the console."""

from contextlib import suppress
from typing import Self

from shoal.errors import LeaseLost, ShoalError
from shoal.tracking import replay_check
from shoal.tracking.console import Console
from shoal.tracking.events import Event, HostsAssigned, Notice, StateChanged
from shoal.tracking.history import History
from shoal.tracking.journal import JournalWriter


class Recorder:
    """As a context, makes sure that the journal says how the block ended."""

    def __init__(self, journal: JournalWriter, history: History, console: Console) -> None:
        self._journal, self.history, self._console = journal, history, console

    def record(self, *events: Event) -> None:
        for entry in map(self._journal.add, events):
            known = len(differences := self.history.replays.differences)
            self.history.apply(entry)
            self._console.show(entry)
            self.record(*(Notice(replay_check.describe(new)) for new in differences[known:]))

    def flush(self) -> None:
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
