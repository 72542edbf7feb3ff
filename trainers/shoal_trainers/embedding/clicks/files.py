"""Parquet and CSV files, read as batches of the columns that are asked for."""

import csv
import difflib
import io
from collections.abc import Iterator, Sequence

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from shoal.errors import JobError, first_line
from shoal.storage.paths import AnyPath
from shoal.storage.text_io import encoding_of, open_bytes

_BATCH_ROWS = 1 << 16
_BLOCK_BYTES = 16 << 20  # also the longest row
_DELIMITERS = ",\t;"


def read_columns(key: str, file: AnyPath, names: Sequence[str]) -> Iterator[list[pa.Array]]:
    """Yields the named columns in batches. CSV needs a header, and its cells stay text."""
    try:
        with file.open("rb") as start:
            is_parquet = start.read(4) == b"PAR1" or file.name.lower().endswith(".parquet")
        yield from (_parquet if is_parquet else _csv)(file, names)
    except (_BadHeader, pa.ArrowException, OSError, UnicodeError, csv.Error) as error:
        reason = first_line(error)
        remedy = "" if isinstance(error, _BadHeader) else "; give Parquet, or CSV in UTF-8"
        raise JobError(f"{key} = {str(file)!r}: {reason}{remedy}") from None


class _BadHeader(Exception):
    pass


def _parquet(file: AnyPath, names: Sequence[str]) -> Iterator[list[pa.Array]]:
    with file.open("rb") as stored, pyarrow.parquet.ParquetFile(stored) as table:
        _check_header(table.schema_arrow.names, names)
        for batch in table.iter_batches(_BATCH_ROWS, columns=names):
            yield [batch.column(name) for name in names]


def _csv(file: AnyPath, names: Sequence[str]) -> Iterator[list[pa.Array]]:
    with open_bytes(file) as stream:
        start = stream.read(_BLOCK_BYTES)
    encoding = encoding_of(start)
    if not (text := start.decode(encoding, "replace").lstrip("\r\n")):
        return
    delimiter = max(_DELIMITERS, key=text.splitlines()[0].count)
    header = next(csv.reader(io.StringIO(text, newline=""), delimiter=delimiter))
    _check_header(tidy := [name.strip() for name in header], names)
    as_written = [header[tidy.index(name)] for name in names]
    with open_bytes(file) as stream:
        reader = pyarrow.csv.open_csv(
            stream,
            # With threads, an error would not say which row it is about.
            pyarrow.csv.ReadOptions(
                use_threads=False, block_size=_BLOCK_BYTES, encoding=encoding.removesuffix("-sig")
            ),
            pyarrow.csv.ParseOptions(
                delimiter=delimiter,
                newlines_in_values=True,
                invalid_row_handler=lambda row: "error" if row.text.strip() else "skip",
            ),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(as_written, pa.string()), include_columns=as_written
            ),
        )
        yield from (batch.columns for batch in reader)


def _check_header(header: list[str], names: Sequence[str]) -> None:
    for name in names:
        if header.count(name) > 1:
            raise _BadHeader(f"two columns are called {name!r}; rename one")
        if name not in header:
            close = [other for other in header if other.lower() == name.lower()]
            close += difflib.get_close_matches(name, header, 1)
            hint = f"did you mean {close[0]!r}?" if close else f"it has {str(header)[:300]}"
            raise _BadHeader(f"there is no column {name!r}; {hint}")
