"""CSV as Shoal 0.1 read it, in which a stray quote swallows rows. Its runs resume with this."""

import csv
import io
from collections.abc import Iterator, Sequence

import pyarrow as pa
import pyarrow.csv

from shoal.data.ingest.csv_header import BadHeader, find_column
from shoal.storage.paths import AnyPath
from shoal.storage.text_io import encoding_of, open_bytes

_BLOCK_BYTES = 16 << 20  # also the longest row


def read_batches(file: AnyPath, names: Sequence[str]) -> Iterator[pa.RecordBatch]:
    with open_bytes(file) as stream:
        start = stream.read(_BLOCK_BYTES)
    encoding = encoding_of(start)
    if not (text := start.decode(encoding, "replace").lstrip("\r\n")):
        return
    delimiter = max(",\t;", key=text.splitlines()[0].count)
    try:
        header = next(csv.reader(io.StringIO(text, newline=""), delimiter=delimiter))
    except csv.Error as error:
        raise BadHeader(f"its first line is no header ({error})") from None
    tidy = [name.strip() for name in header]
    as_written = [header[find_column(tidy, name)] for name in names]
    with open_bytes(file) as stream:
        yield from pyarrow.csv.open_csv(
            stream,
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
