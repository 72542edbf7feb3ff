"""The journal's files, each named `<first>-<last>.json` for the numbers of its rows.

Small files are merged into a larger one and then deleted, so a long run leaves few. Readers take
each number once from whichever file has it.
"""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import pydantic_core

from shoal.storage import paths
from shoal.storage.paths import AnyPath

Row = tuple[int, float, dict[str, Any]]  # an entry's number, time and event

_MERGE_EVERY = 32
_FULL_BYTES = 4 << 20  # a file of this size is merged no further, since readers parse files whole
_MAX_LEFTOVERS = 256
_NAME = re.compile(r"(\d+)-(\d+)\.json")


class _Segment(NamedTuple):
    first: int
    last: int
    path: AnyPath


class _Part(NamedTuple):
    """A stored segment that will be merged. With its text at hand, a merge reads nothing back."""

    segment: _Segment
    text: bytes  # the rows, without the list's brackets
    level: int  # how many merges made it


class SegmentWriter:
    def __init__(self, folder: AnyPath, before_write: Callable[[], None]) -> None:
        self._folder, self._before_write = folder, before_write
        self._inherited = _segments(folder)
        # A torn file's numbers are not used again: a reader may have seen them.
        self.last = max((segment.last for segment in self._inherited), default=0)
        self._parts: list[_Part] = []
        self._merging: slice | None = None  # kept after a failure, so that a retry has its name
        self._obsolete: list[_Segment] = []

    def append(self, rows: list[Row]) -> None:
        self._parts.append(self._write(rows[0][0], rows[-1][0], _encode(rows), level=0))
        self.last = rows[-1][0]

    def compact(self) -> None:
        """Merges what is due. The rows are safe already, so a failure only postpones that."""
        with suppress(OSError):
            while span := self._merging or self._due():
                self._merging = span
                self._merge(span)
                self._merging = None
            while self._obsolete:
                self._obsolete[-1].path.unlink(missing_ok=True)
                self._obsolete.pop()

    def _due(self) -> slice | None:
        size = start = 0
        for index, part in enumerate(self._parts):
            size += len(part.text)
            start = start if part.level == self._parts[start].level else index
            if size >= _FULL_BYTES:
                return slice(0, index + 1)
            if index + 1 - start == _MERGE_EVERY:
                return slice(start, index + 1)
        return None

    def _merge(self, span: slice) -> None:
        merged, *others = parts = self._parts[span]
        if others:
            parts = self._leftovers() + parts
            first, last = parts[0].segment.first, parts[-1].segment.last
            text = b",".join(part.text for part in parts)
            try:
                merged = self._write(first, last, text, merged.level + 1)
            except OSError:
                self._path(first, last).unlink(missing_ok=True)  # it may be what fills the disk
                raise
            replaced = {*self._inherited, *(part.segment for part in parts)}
            self._obsolete += [s for s in replaced if s.first >= first]
        self._inherited = []
        self._parts[span] = [merged] if len(merged.text) < _FULL_BYTES else []

    def _leftovers(self) -> list[_Part]:
        """Returns the small files that earlier launches left, or each would add to the listing."""
        found: list[_Part] = []
        size, below = 0, self._parts[0].segment.first
        for segment in sorted(self._inherited, key=lambda s: (-s.last, s.first))[:_MAX_LEFTOVERS]:
            if segment.last < below and (rows := _read(segment)):
                text = _encode(rows)
                if (size := size + len(text)) >= _FULL_BYTES:
                    break
                found.insert(0, _Part(segment, text, level=0))
                below = segment.first
        return found

    def _write(self, first: int, last: int, text: bytes, level: int) -> _Part:
        self._before_write()
        paths.write_file(path := self._path(first, last), b"[%b]" % text)
        return _Part(_Segment(first, last, path), text, level)

    def _path(self, first: int, last: int) -> AnyPath:
        return self._folder / f"{first:010}-{last:010}.json"


def read_rows(folder: AnyPath, after: int) -> Iterator[list[Row]]:
    """Yields the rows numbered above `after`, in order, a file's worth at a time."""
    stuck_at: object = None
    while segments := [segment for segment in _segments(folder) if segment.last > after]:
        unreadable: list[_Segment] = []
        beyond = None  # the first number after a gap
        for segment in segments:
            if segment.first > after + 1:
                beyond = segment.first
                break
            if segment.last <= after:
                continue
            if rows := _read(segment):
                yield rows if segment.first > after else [row for row in rows if row[0] > after]
                after, unreadable = segment.last, []
            else:
                unreadable.append(segment)
        if not (unreadable or beyond):
            return
        # Files may have been merged or finished since the listing. Only a gap that looks the same
        # twice is a torn file.
        if stuck_at != (gap := (after, unreadable, beyond)):
            stuck_at = gap
        elif beyond:
            after = beyond - 1
        else:
            return


def has_row(folder: AnyPath, number: int, time: float) -> bool:
    for segment in _segments(folder):
        # Only another writer makes a file so large that it is too slow to parse for this.
        if segment.last == number and segment.path.stat().st_size > 4 * _FULL_BYTES:
            return True
    row = next(read_rows(folder, number - 1), [()])[0]
    return tuple(row[:2]) == (number, time)


def written_at(folder: AnyPath) -> float | None:
    """Returns the time of the last write, by the storage's clock."""
    last = max(_segments(folder), key=lambda segment: segment.last, default=None)
    return last.path.stat().st_mtime if last else None


def _segments(folder: AnyPath) -> list[_Segment]:
    named = ((_NAME.fullmatch(path.name), path) for path in paths.entries(folder))
    segments = (_Segment(int(name[1]), int(name[2]), path) for name, path in named if name)
    return sorted(segments, key=lambda segment: (segment.first, -segment.last))


def _encode(rows: list[Row]) -> bytes:
    return json.dumps(rows, separators=(",", ":")).encode()[1:-1]


def _read(segment: _Segment) -> list[Row] | None:
    """Returns the file's rows, or None if it is missing or torn."""
    try:
        content = segment.path.read_bytes()
    except FileNotFoundError:
        return None
    # The first is twice as fast, but refuses the lone surrogates that undecodable names leave.
    for parse in (pydantic_core.from_json, json.loads):
        with suppress(ValueError):
            return parse(content)
    return None
