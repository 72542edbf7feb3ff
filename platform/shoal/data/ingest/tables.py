"""Reads CSV and TSV, as programs and spreadsheets write them, in batches of text columns."""

import io
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from shoal.data.ingest.csv_header import BadHeader, find_column, find_layout, matching
from shoal.data.ingest.csv_rows import Lines, Row, read_rows
from shoal.errors import JobError
from shoal.storage.paths import AnyPath
from shoal.storage.text_io import open_text

OnBadRow = Callable[[str, str], None]  # takes the place and the reason; raises, or returns to skip
_START = 1 << 18  # characters in which the header is sought
_BLOCK = 4 << 20  # characters in a batch
_UNDECODED = re.compile("[\udc80-\udcff]")
_NOT_UTF8 = "not UTF-8 text; save the file as UTF-8"


@contextmanager
def open_csv(
    file: AnyPath, column_names: Sequence[str] | None = None, wanted: Collection[str] = ()
) -> Iterator["CsvTable"]:
    """Opens a table. The `wanted` names help to find its header, which then spells them so."""
    with open_text(file, errors="surrogateescape") as text:
        yield CsvTable(file, Lines(text), column_names, wanted)


class CsvTable:
    """A file that is read once. An empty one has an empty `header` and no batches."""

    def __init__(
        self, file: AnyPath, lines: Lines, given: Sequence[str] | None, wanted: Collection[str]
    ) -> None:
        start = lines.take(_START)
        if start and "\0" in start[0]:
            raise JobError(f"{file}: not CSV in UTF-8, nor in UTF-16 with a byte-order mark")
        self._file, self._lines, self._layout = file, lines, find_layout(start, given, wanted)
        self.delimiter, self.title_rows = self._layout.delimiter, self._layout.title_rows
        self.lines: Sequence[int] = ()  # on which each row of the latest batch starts
        self._width = len(self._layout.names)
        self.header = list(self._layout.names)
        while self.header and not self.header[-1]:
            self.header.pop()
        for name in wanted:
            for number in matching(self.header, name):
                if self.header[number] not in wanted:
                    self.header[number] = name
        lines.put_back(start[(self._layout.header_line or self._layout.first_line) - 1 :])
        self._header_cells, self._header_text = None, None
        if self._layout.header_line:
            cells = next(read_rows(lines, self.delimiter)).cells
            if self._width > 1:  # files that were joined repeat their header
                self._header_cells, self._header_text = cells, start[self._layout.header_line - 1]
        self._first_width = 0

    def batches(self, names: Sequence[str], on_bad_row: OnBadRow) -> Iterator[pa.RecordBatch]:
        """Yields the named columns as strings, without empty rows."""
        if not self.header:
            return
        numbers = [self._find(name, names) for name in names]
        while block := self._lines.take(_BLOCK):
            done = self._lines.done
            if (columns := self._in_bulk(block, numbers)) is not None:
                self.lines = range(done - len(block) + 1, done + 1)
            else:
                self._lines.put_back(block)
                self.lines, columns = self._row_by_row(done, numbers, on_bad_row)
            if self.lines:
                yield pa.record_batch(columns, names=list(names))

    def _find(self, name: str, names: Sequence[str]) -> int:
        try:
            return find_column(self.header, name)
        except BadHeader as error:
            reason = str(error)
        if _UNDECODED.search("".join(self.header)):
            reason = _NOT_UTF8
        elif self._layout.header_line and not any(matching(self.header, n) for n in names):
            reason += " If the file has no header, name its columns in data.column_names"
        raise JobError(f"{self._file}: {reason}")

    def _in_bulk(self, block: list[str], numbers: list[int]) -> list[pa.Array] | None:
        """Reads a block in which each line is a sound row, and returns None for any other."""
        if (self._layout.unknown_header or 0) > self._lines.done - len(block):
            return None
        text, mark = "".join(block), f"\\x{ord(self.delimiter):02x}"
        if self._header_text and self._header_text in text:
            return None
        cell = rf'(?:"(?:[^"]|"")*"|[^"{mark}]*)'
        names = [str(number) for number in range(self._width)]
        try:
            lines = pa.array(block, pa.string())
            if pc.any(pc.match_substring_regex(lines, rf'^[\s\pZ\x1a"{mark}]*$')).as_py():
                return None
            quoting = rf"^{cell}(?:{mark}{cell})*\n?$"
            if '"' in text and not pc.all(pc.match_substring_regex(lines, quoting)).as_py():
                return None
            table = pyarrow.csv.read_csv(
                io.BytesIO(content := text.encode()),
                pyarrow.csv.ReadOptions(
                    use_threads=False, block_size=len(content) + 1, column_names=names
                ),
                pyarrow.csv.ParseOptions(delimiter=self.delimiter),
                pyarrow.csv.ConvertOptions(
                    column_types=dict.fromkeys(names, pa.string()),
                    include_columns=[names[number] for number in {*numbers}],
                ),
            )
        except (pa.ArrowInvalid, UnicodeEncodeError):
            return None
        self._first_width = self._first_width or self._width
        return [table[names[number]].combine_chunks() for number in numbers]

    def _row_by_row(
        self, last_line: int, numbers: list[int], on_bad_row: OnBadRow
    ) -> tuple[list[int], list[pa.Array]]:
        lines, kept = [], []
        for row in read_rows(self._lines, self.delimiter, self._width):
            if not row.is_blank and not self._is_header(row):
                if fault := self._fault(row, numbers):
                    on_bad_row(f"{self._file}, line {row.line}", fault)
                else:
                    lines.append(row.line)
                    kept.append(row.cells)
            if self._lines.done >= last_line:
                break
        return lines, [pa.array([cells[n] for cells in kept], pa.string()) for n in numbers]

    def _is_header(self, row: Row) -> bool:
        return [row.cells[0].lstrip("\ufeff"), *row.cells[1:]] == self._header_cells

    def _fault(self, row: Row, numbers: list[int]) -> str | None:
        if row.fault:
            return row.fault
        if row.line == self._layout.unknown_header:
            return "it looks like a header; remove data.column_names, or give it the same names"
        count, has_more = len(row.cells), any(cell.strip() for cell in row.cells[self._width :])
        # Rows may end in spare delimiters if the first does. Elsewhere they mean shifted cells.
        self._first_width = self._first_width or count
        if has_more or not len(self.header) <= count <= max(self._width, self._first_width):
            source = "the header" if self._layout.header_line else "data.column_names"
            remedy = "quote a cell that holds the delimiter" if has_more else "mend the row"
            cells = f"{count} cell{'s' * (count != 1)}"
            return f"it has {cells}, and {source} has {len(self.header)}; {remedy}"
        if any(not row.cells[n].isascii() and _UNDECODED.search(row.cells[n]) for n in numbers):
            return _NOT_UTF8
        return None
