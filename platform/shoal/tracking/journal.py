"""The journal: numbered events in immutable files, which `segments` names and merges.

One thread may add entries while another flushes them, and any process may read meanwhile.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

from shoal.storage.paths import AnyPath
from shoal.tracking import codec
from shoal.tracking.events import Event, Stepped
from shoal.tracking.segments import Row, SegmentWriter, read_rows

_ROWS_PER_WRITE = 4096  # so that the backlog of an outage makes no huge file
# Setting the time of day does not move this clock, and it runs on while the machine sleeps.
_STEADY_CLOCK = getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)
_decode = codec.Decoder(Event)


class Entry(NamedTuple):
    number: int
    time: float
    event: Event


class JournalWriter:
    def __init__(self, folder: AnyPath, before_write: Callable[[], None]) -> None:
        self.folder = folder
        self._epoch = time.time() - time.clock_gettime(_STEADY_CLOCK)
        self._segments = SegmentWriter(folder, before_write)
        self._count = self._segments.last
        self._pending: deque[Entry] = deque()  # its two ends need no lock
        self._batch: list[Row] = []
        self._flushing = threading.Lock()

    def add(self, event: Event) -> Entry:
        """Numbers and queues the event. It never touches storage, nor waits for `flush`."""
        self._count += 1
        now = self._epoch + time.clock_gettime(_STEADY_CLOCK)
        entry = Entry(self._count, round(now, 3), event)
        self._pending.append(entry)
        return entry

    def flush(self) -> int:
        """Stores all that was added before the call, and returns the last stored number.

        After an `OSError`, call it again.
        """
        with self._flushing:
            left = len(self._pending)
            while self._batch or left:
                # A failed batch is retried as it was, so that it overwrites its own torn file.
                if not self._batch:
                    taken = [self._pending.popleft() for _ in range(min(left, _ROWS_PER_WRITE))]
                    self._batch = [(e.number, e.time, codec.to_json(e.event)) for e in taken]
                    left -= len(taken)
                self._segments.append(self._batch)
                self._batch = []
                self._segments.compact()
            return self._segments.last


def read_journal(folder: AnyPath, after: int = 0) -> Iterator[Entry]:
    """Yields the entries numbered above `after`, in order. Unknown events are skipped."""
    for rows in read_rows(folder, after):
        for number, when, record in rows:
            if record["kind"] == "Stepped":  # nearly all are, and validation takes twice as long
                yield Entry(
                    number, when, Stepped(record["step"], record["stage"], record["values"])
                )
            elif event := _decode(record):
                yield Entry(number, when, event)
