"""What reading a data file takes and gives."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from shoal.errors import JobError
from shoal.job.data import Columns
from shoal.storage.paths import AnyPath

BLOCK = 1 << 17  # characters
Part = tuple[int, int]  # the index of a part of a file, and the number of parts
_FAR_BYTES = 256 << 20


@dataclass(slots=True)
class Line:
    """A line of a part of a file. The lines before the part are counted only to print it."""

    file: AnyPath
    number: int  # within the part
    part_start: int  # in bytes
    count_lines: Callable[[AnyPath, int], int]

    def __str__(self) -> str:
        before = self.part_start and self.count_lines(self.file, self.part_start)
        return f"{self.file}, line {before + self.number}"

    def cheaply(self) -> str:
        """If every part of a huge file counted the lines before it, the time would be quadratic."""
        if self.part_start < _FAR_BYTES:
            return str(self)
        return f"{self.file}, line {self.number} after byte {self.part_start}"


Where = str | Line


class Document(NamedTuple):
    blocks: Iterable[str]  # lazy: consume them before the next document
    prompt: str = ""  # it comes first, and carries no loss
    has_alternative: bool = False  # its record has a chat or ids too, and no `column` chooses
    is_file: bool = False  # it is a whole file of plain text


class TokenRecord(NamedTuple):
    ids: np.ndarray  # int64, with none negative and no padding
    unscored: np.ndarray | None  # true for each id that is no target of the loss
    where: Where


class BadRecord(Exception):
    """One record cannot be read. Its message gives the cause and a remedy."""


@dataclass(frozen=True)
class Reading:
    column: Columns | None = None
    column_names: tuple[str, ...] | None = None
    skip_bad_records: bool = False
    with_chats: bool = True  # if not, `messages` and `input_ids` are read only as the `column`


@dataclass
class Tally:
    """Counts what reading has left out."""

    empty: int = 0
    skipped: int = 0
    first_skipped: str | None = None  # its file, line and reason
    padding: int = 0  # tokens
    title_rows: int = 0  # above a CSV file's header

    def bad_record(self, reading: Reading, where: Where, reason: object) -> None:
        """Counts the record if the job allows skipping it, and otherwise raises `JobError`."""
        if not reading.skip_bad_records:
            raise JobError(
                f"{where}: {reason}. To leave such records out and count them, set "
                "data.skip_bad_records = true"
            ) from None
        self.skipped += 1
        if self.first_skipped is None:
            place = where.cheaply() if isinstance(where, Line) else where
            self.first_skipped = f"{place}: {reason}"


def in_blocks(text: str) -> list[str]:
    if 0 < len(text) <= BLOCK:
        return [text]
    return [text[start : start + BLOCK] for start in range(0, len(text), BLOCK)]


def share(total: int, part: Part) -> range:
    """Returns the part's share of `range(total)`. A single item goes to the first part."""
    index, count = part
    return range(-(-total * index // count), -(-total * (index + 1) // count))
