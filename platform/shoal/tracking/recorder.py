"""Where the coordinator's events go: into the journal, the running totals and the console."""

from shoal.tracking.console import Console
from shoal.tracking.events import Event
from shoal.tracking.history import History
from shoal.tracking.journal import JournalWriter


class Recorder:
    def __init__(self, journal: JournalWriter, history: History, console: Console) -> None:
        self._journal, self._history, self._console = journal, history, console

    def record(self, event: Event) -> None:
        entry = self._journal.add(event)
        self._history.apply(entry)
        self._console.show(entry)

    def flush(self) -> None:
        self._journal.flush()
