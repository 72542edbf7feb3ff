"""Reads the records of Parquet, Arrow and CSV files."""

import itertools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import pyarrow
import pyarrow.ipc
import pyarrow.parquet

from shoal.data.ingest.columns import NoColumn, Record, RecordParser
from shoal.data.ingest.records import BadRecord, Part, share
from shoal.data.ingest.tables import open_csv
from shoal.errors import JobError, first_line
from shoal.storage.paths import AnyPath
from shoal.storage.text_io import Head

_BATCH_ROWS = 256


def read_parquet(file: AnyPath, head: Head, parser: RecordParser, part: Part) -> Iterator[Record]:
    with _faults(file, "Parquet"), file.open("rb") as stored:
        # Without a buffer it would read a row group whole, which may be all of the file.
        table = pyarrow.parquet.ParquetFile(stored, buffer_size=1 << 20, pre_buffer=False)
        names = parser.needed(table.schema_arrow.names)
        groups = share(table.num_row_groups, part)
        before = sum(table.metadata.row_group(group).num_rows for group in range(groups.start))
        if groups:
            batches = table.iter_batches(_BATCH_ROWS, list(groups), names, use_threads=False)
            yield from _records(file, batches, parser, before)


def read_arrow(file: AnyPath, head: Head, parser: RecordParser, part: Part) -> Iterator[Record]:
    with _faults(file, "Arrow"):
        if _is_stream(head) and isinstance(file, Path) and part[1] > 1:
            yield from _part_of_stream(file, parser, part)
        elif part[0] == 0:
            with file.open("rb") as stored:
                header, batches = open_arrow(stored, head)
                names = parser.needed(header)
                yield from _records(file, (batch.select(names) for batch in batches), parser)


def read_csv(file: AnyPath, head: Head, parser: RecordParser, part: Part) -> Iterator[Record]:
    if part[0] > 0:
        return
    given = parser.reading.column_names
    hint = "" if given else ". If the file has no header, name its columns in data.column_names"
    with _faults(file, "CSV", hint), open_csv(file, given, parser.candidates()) as table:
        if table.title_rows and not given:
            # A first row as wide as the table is no title: a cell below it just says "text".
            with open_csv(file, given) as untitled:
                if len(untitled.header) >= len(table.header) > 1:
                    parser.columns(untitled.header)
        parser.tally.title_rows += table.title_rows
        if table.header:
            for batch in table.batches(parser.needed(table.header), parser.reject):
                yield from _parsed(batch, (f"{file}, line {n}" for n in table.lines), parser)


def open_arrow(stored: IO[bytes], head: Head) -> tuple[list[str], Iterable[Any]]:
    """Returns the columns' names and the batches, of Arrow's file or its stream format."""
    if _is_stream(head):
        stream = pyarrow.ipc.open_stream(stored)
        return stream.schema.names, stream
    reader = pyarrow.ipc.open_file(stored)
    return reader.schema.names, map(reader.get_batch, range(reader.num_record_batches))


def _is_stream(head: Head) -> bool:
    return not head.content.startswith(b"ARROW1")


def _part_of_stream(file: Path, parser: RecordParser, part: Part) -> Iterator[Record]:
    """A stream has no index, but in a memory map, passing over a batch reads only its header."""
    with pyarrow.memory_map(str(file)) as source:
        reader, span, before = pyarrow.ipc.open_stream(source), share(source.size(), part), 0
        names, start = parser.needed(reader.schema.names), 0
        for batch in reader:
            if start in span:
                yield from _records(file, [batch.select(names)], parser, before)
            if (start := source.tell()) >= span.stop:
                return
            before += len(batch)


def _records(
    file: AnyPath, batches: Iterable[Any], parser: RecordParser, before: int = 0
) -> Iterator[Record]:
    places = (f"{file}, row {number}" for number in itertools.count(before + 1))
    for batch in batches:
        yield from _parsed(batch, places, parser)


def _parsed(batch: Any, places: Iterator[str], parser: RecordParser) -> Iterator[Record]:
    for row, where in zip(_rows(batch), places, strict=False):
        try:
            if (record := parser.parse(row, where)) is not None:
                yield record
        except BadRecord as error:
            parser.reject(where, error)


def _rows(batch: Any) -> Iterator[dict[str, Any]]:
    names = batch.schema.names
    for start in range(0, len(batch), _BATCH_ROWS):
        columns = map(_cells, batch.slice(start, _BATCH_ROWS).columns)
        yield from (dict(zip(names, cells, strict=True)) for cells in zip(*columns, strict=True))


def _cells(column: Any) -> Iterable[Any]:
    """Lists of integers become NumPy arrays, since a Python object for each token is slow."""
    is_list = pyarrow.types.is_list(column.type) or pyarrow.types.is_large_list(column.type)
    if is_list and pyarrow.types.is_integer(column.type.value_type):
        values, ends = column.flatten(), column.value_lengths()
        if not (column.null_count or values.null_count):
            flat, lengths = values.to_numpy(), ends.to_numpy()
            return [flat[end - n : end] for n, end in zip(lengths, lengths.cumsum(), strict=True)]
    return column.to_pylist()


@contextmanager
def _faults(file: AnyPath, format_name: str, column_hint: str = "") -> Iterator[None]:
    try:
        yield
    except NoColumn as error:
        raise JobError(f"{file}: {error}{column_hint}") from None
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        if getattr(error, "errno", None) is not None:  # the storage's fault, not the file's
            raise
        reason = first_line(error)
        raise JobError(f"{file}: not readable as {format_name} ({reason}); copy it again") from None


READERS = {"parquet": read_parquet, "arrow": read_arrow, "csv": read_csv}
