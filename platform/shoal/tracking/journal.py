"""The journal: numbered events in immutable files named `<first>-<last>.json`.

Small files are merged into a larger one and then deleted, so a long run leaves few. Readers take
each number once from whichever file has it.
"""

import re
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from shoal.storage import json_files, paths
from shoal.storage.paths import AnyPath
from shoal.tracking import codec
from shoal.tracking.events import Event

_MERGE_EVERY = 32
_MERGE_LEVELS = 2  # so that no merge holds the coordinator up for long
_decode = codec.Decoder(Event)


class Entry(NamedTuple):
    number: int
    time: float
    event: Event


class _Segment(NamedTuple):
    first: int
    last: int
    path: AnyPath


class JournalWriter:
    def __init__(self, folder: AnyPath, before_write: Callable[[], None]) -> None:
        self._folder, self._before_write = folder, before_write
        self._count = max((segment.last for segment in _segments(folder)), default=0)
        self._pending: list[list[object]] = []
        self._levels: list[list[_Segment]] = [[] for _ in range(_MERGE_LEVELS)]

    def add(self, event: Event) -> Entry:
        self._count += 1
        entry = Entry(self._count, round(time.time(), 3), event)
        self._pending.append([entry.number, entry.time, codec.to_json(event)])
        return entry

    def flush(self) -> None:
        if self._pending:
            self._write(self._pending, level=0)
            self._pending = []

    def _write(self, rows: list[list[object]], level: int) -> None:
        self._before_write()
        first, last = self._count - len(rows) + 1, self._count
        segment = _Segment(first, last, self._folder / f"{first:010}-{last:010}.json")
        json_files.write(segment.path, rows)
        if level == _MERGE_LEVELS:
            return
        self._levels[level].append(segment)
        if len(self._levels[level]) == _MERGE_EVERY:
            parts, self._levels[level] = self._levels[level], []
            self._write(
                [row for part in parts for row in json_files.read(part.path) or ()], level + 1
            )
            for part in parts:
                part.path.unlink(missing_ok=True)


def read_journal(folder: AnyPath, after: int = 0) -> Iterator[Entry]:
    """Yields the entries numbered above `after`, in order. Unknown events are skipped."""
    gap_confirmed = False
    while True:
        for segment in _segments(folder):
            if segment.last <= after:
                continue
            if segment.first > after + 1 and not gap_confirmed:
                break
            for number, when, record in json_files.read(segment.path) or ():
                if number > after:
                    after, gap_confirmed = number, False
                    if event := _decode(record):
                        yield Entry(number, when, event)
        else:
            if gap_confirmed or all(segment.last <= after for segment in _segments(folder)):
                return
        # Files may have been merged since the listing. A gap that is there twice is a torn file.
        gap_confirmed = True


def _segments(folder: AnyPath) -> list[_Segment]:
    named = ((re.fullmatch(r"(\d+)-(\d+)\.json", p.name), p) for p in paths.entries(folder))
    segments = (_Segment(int(name[1]), int(name[2]), path) for name, path in named if name)
    return sorted(segments, key=lambda segment: (segment.first, -segment.last))
