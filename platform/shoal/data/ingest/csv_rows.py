"""Splits lines of CSV into rows, so that a stray quote never swallows the rows after it.

PyArrow and Python's `csv` read on to the next quote, wherever it is, and cannot go back.
"""

import re
from collections import deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

ONE_COLUMN = "\x1f"  # stands in for the delimiter of a file that has none
_LONGEST_ROW = 64 << 20  # bounds the search for a closing quote, in characters
_QUOTED_TEXT = re.compile(r'(?:[^"]++|"")*+')
_OPENING = re.compile(r' *"')
_NUMBER = re.compile(r"\s*[-+]?\d+([.,]\d+)?\s*")
_UNCLOSED = 'a quoted cell is not closed where it ends; close it, and write a quote within it as ""'


class Row(NamedTuple):
    line: int
    cells: list[str]
    fault: str | None = None

    @property
    def is_blank(self) -> bool:
        return not self.fault and not any(cell.strip().strip("\x1a") for cell in self.cells)


def is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell))


class Lines:
    """A file's lines, numbered from 1. Lines that were read too far can be put back."""

    def __init__(self, lines: Iterable[str]) -> None:
        self._lines, self._returned, self.done = iter(lines), deque[str](), 0

    def __iter__(self) -> Iterator[str]:
        return self

    def __next__(self) -> str:
        line = self._returned.popleft() if self._returned else next(self._lines)
        self.done += 1
        return line

    def take(self, characters: int) -> list[str]:
        taken = []
        for line in self:
            taken.append(line)
            if (characters := characters - len(line)) <= 0:
                break
        return taken

    def put_back(self, lines: list[str]) -> None:
        self._returned.extendleft(reversed(lines))
        self.done -= len(lines)


def read_rows(lines: Lines, delimiter: str, width: int | None = None) -> Iterator[Row]:
    """Yields rows, reading no further than the last one's end. `width` is the header's."""
    for line in lines:
        number, read = lines.done, [line]
        as_written = line.removesuffix("\n").split(delimiter)
        if '"' not in line:
            yield Row(number, as_written)
            continue
        cells = _unquoted(read, lines, delimiter)
        # Most programs that write TSV quote nothing, so there a quote may be mere text.
        may_be_text = delimiter in ("\t", ONE_COLUMN)
        fits = len(as_written) == (width or len(as_written))
        if (
            cells is None
            or (fits and _are_rows(read, delimiter))
            or (may_be_text and len(as_written) == width != len(cells))
        ):
            lines.put_back(read[1:])
            yield Row(number, as_written, None if may_be_text else _UNCLOSED)
        else:
            yield Row(number, cells)


def _unquoted(read: list[str], lines: Lines, delimiter: str) -> list[str] | None:
    """Returns a row's cells by RFC 4180, or None. Appends the further lines it takes to `read`."""
    cells, line, at, size = [], read[0], 0, 0
    while True:
        parts = []
        if opening := _OPENING.match(line, at):
            at = opening.end()
            while (text := _QUOTED_TEXT.match(line, at)) and text.end() == len(line):
                parts.append(text[0])
                if (size := size + len(line)) > _LONGEST_ROW or not (line := next(lines, "")):
                    return None
                read.append(line)
                at = 0
            assert text
            parts.append(text[0])
            at = text.end() + 1
        end = line.find(delimiter, at)
        rest = line[at:].removesuffix("\n") if end < 0 else line[at:end]
        if opening and rest.strip():
            return None
        cells.append("".join(parts).replace('""', '"') if opening else rest)
        if end < 0:
            return cells
        at = end + 1


def _are_rows(read: list[str], delimiter: str) -> bool:
    """Tells whether lines that two quotes join are whole rows, as with `"red` and `pipe 12"`."""
    if len(read) == 1 or delimiter not in read[0]:
        return False
    first, *others = (line.split(delimiter) for line in read if line.strip())
    alike = [cells for cells in others if len(cells) == len(first)]
    if delimiter == "\t" and 2 * sum(bool(cells[0]) for cells in alike) > len(others):
        return True
    # Prose has commas too, and code is indented with tabs, but neither has a column of numbers.
    columns = zip(first, *alike, strict=True)
    return 2 * len(alike) > len(others) and any(all(map(is_number, cells)) for cells in columns)
