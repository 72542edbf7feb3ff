"""Parquet, Arrow and CSV files, read as batches of the columns that are asked for."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet

from shoal.data.ingest.csv_header import BadHeader, find_column
from shoal.data.ingest.formats import kind_by_content
from shoal.data.ingest.table_records import open_arrow
from shoal.data.ingest.tables import OnBadRow, open_csv
from shoal.errors import JobError, first_line
from shoal.job.data import Data
from shoal.storage.paths import AnyPath
from shoal.storage.text_io import Head, read_head
from shoal_trainers.embedding.clicks import csv_v1

_BATCH_ROWS = 1 << 16


class Rows(NamedTuple):
    columns: list[pa.Array]
    places: Sequence[int]  # each row's number in the file, counted in `unit`
    unit: str = "row"
    delimiter: str | None = None
    title_rows: int = 0


def read_columns(
    file: AnyPath, names: Sequence[str], data: Data, on_bad_row: OnBadRow
) -> Iterator[Rows]:
    """Yields the named columns in batches. The cells of CSV stay text."""
    head = read_head(file)
    if data.tokenization_version == 1 and not data.column_names:
        kind = "parquet" if head.content.startswith(b"PAR1") else "csv_v1"
    else:
        kind = kind_by_content(file, head)
    try:
        match kind:
            case "parquet":
                yield from _parquet(file, names)
            case "arrow":
                yield from _arrow(file, head, names)
            case "json":
                raise JobError(f"{file}: model.task = clicks reads no JSON; give Parquet or CSV")
            case "csv_v1":
                yield from _numbered(csv_v1.read_batches(file, names), range(len(names)))
            case _:
                with open_csv(file, data.column_names, names) as table:
                    for batch in table.batches(names, on_bad_row):
                        yield Rows(
                            batch.columns, table.lines, "line", table.delimiter, table.title_rows
                        )
    except BadHeader as error:
        raise JobError(f"{file}: {error}") from None
    except (pa.ArrowException, OSError, UnicodeError) as error:
        if getattr(error, "errno", None) is not None:  # the storage's fault, not the file's
            raise
        raise JobError(f"{file}: not readable ({first_line(error)}); copy it again") from None


def _parquet(file: AnyPath, names: Sequence[str]) -> Iterator[Rows]:
    with file.open("rb") as stored, pyarrow.parquet.ParquetFile(stored) as table:
        header = table.schema_arrow.names
        as_written = [header[find_column(header, name)] for name in names]
        yield from _numbered(table.iter_batches(_BATCH_ROWS, columns=as_written), as_written)


def _arrow(file: AnyPath, head: Head, names: Sequence[str]) -> Iterator[Rows]:
    with file.open("rb") as stored:
        header, batches = open_arrow(stored, head)
        yield from _numbered(batches, [find_column(header, name) for name in names])


def _numbered(batches: Iterable[pa.RecordBatch], columns: Sequence[Any]) -> Iterator[Rows]:
    first = 1
    for batch in batches:
        yield Rows([batch.column(key) for key in columns], range(first, first + len(batch)))
        first += len(batch)
