"""Reads the documents in a file of text, JSON Lines or Parquet."""

import difflib
import json
import re
import reprlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from shoal.data.ingest.files import kind_of
from shoal.errors import JobError, first_line
from shoal.job.data import Columns
from shoal.storage.paths import AnyPath
from shoal.storage.text_io import open_text

BLOCK = 1 << 17  # characters
_PAIR = ("prompt", "completion")
_BATCH_ROWS = 256


class Document(NamedTuple):
    blocks: Iterable[str]  # lazy: consume them before the next document
    prompt: str = ""  # it comes first, and carries no loss


class _BadRecord(Exception):
    pass


def read_documents(file: AnyPath, column: Columns | None) -> Iterator[Document]:
    """Yields the file's documents, leaving out empty ones."""
    return _READERS[kind_of(file)](file, column)


def _text(file: AnyPath, column: Columns | None) -> Iterator[Document]:
    def blocks() -> Iterator[str]:
        with open_text(file) as text:
            while block := text.read(BLOCK) + text.readline(BLOCK):
                if "\0" in block:
                    raise JobError(f"{file}: holds NUL bytes, so is not text; save it as UTF-8")
                yield block

    with open_text(file) as text:
        start = text.readline(BLOCK)
    with suppress(_BadRecord):
        _columns(_parsed(start), column)
        raise JobError(f"{file}: it holds JSON records; end its name with .jsonl")
    if column and re.search(r"\.[ct]sv\b", file.name.lower()):
        raise JobError(f"{file}: data.column reads JSON Lines and Parquet; convert it to either")
    return iter([Document(blocks())] if start else [])


def _json_lines(file: AnyPath, column: Columns | None) -> Iterator[Document]:
    with open_text(file) as text:
        for number, line in enumerate(text, 1):
            try:
                if line := line.lstrip("\ufeff").strip():  # concatenated files keep BOMs
                    yield from _document(record := _parsed(line), _columns(record, column))
            except _BadRecord as error:
                raise JobError(f"{file}, line {number}: {error}") from None


def _parsed(line: str) -> dict[str, Any]:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        reason = getattr(error, "msg", error)
        raise _BadRecord(f"not JSON ({reason}); write one whole object on each line") from None
    if not isinstance(record, dict):
        raise _BadRecord('write one object on each line, as in {"text": "..."}')
    return record


def _parquet(file: AnyPath, column: Columns | None) -> Iterator[Document]:
    import pyarrow.parquet

    row = 0
    try:
        with file.open("rb") as stored:
            # Without a buffer it would read a row group whole, which may be all of the file.
            table = pyarrow.parquet.ParquetFile(stored, buffer_size=1 << 20, pre_buffer=False)
            names = _columns(table.schema_arrow.names, column)
            for batch in table.iter_batches(_BATCH_ROWS, columns=names, use_threads=False):
                for record in batch.to_pylist():
                    row += 1
                    yield from _document(record, names)
    except _BadRecord as error:
        raise JobError(f"{file}{f', row {row}' * bool(row)}: {error}") from None
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        reason = first_line(error)
        raise JobError(f"{file}: not readable as Parquet ({reason}); copy it again") from None


def _columns(present: Collection[str], column: Columns | None) -> tuple[str, ...]:
    """Returns the name of the text column, or those of the prompt and completion columns."""
    if column is None:
        if (paired := all(name in present for name in _PAIR)) and "text" in present:
            raise _BadRecord("it has text, and also prompt and completion; choose by data.column")
        column = _PAIR if paired else "text"
    for name in (names := (column,) if isinstance(column, str) else column):
        if name not in present:
            close = difflib.get_close_matches(name, present, 1)
            has = repr(close[0]) if close else reprlib.repr(list(present))
            raise _BadRecord(f"there is no column {name!r}, but {has}; set data.column")
    return names


def _document(record: Mapping[str, Any], names: tuple[str, ...]) -> Iterator[Document]:
    *prompt, text = (_string(name, record[name]) for name in names)
    if text or any(prompt):
        yield Document(in_blocks(text), *prompt)


def in_blocks(text: str) -> list[str]:
    return [text[start : start + BLOCK] for start in range(0, len(text), BLOCK)]


def _string(name: str, value: Any) -> str:
    try:
        if isinstance(value, str | bytes):  # JSON can hold half of a surrogate pair
            return (value if isinstance(value, bytes) else value.encode()).decode()
    except UnicodeError:
        raise _BadRecord(f"{name!r} is not valid Unicode; fix or remove it") from None
    found = "null" if value is None else reprlib.repr(value)
    raise _BadRecord(f"{name!r} is {found}, where text belongs; fix or remove it")


_READERS = {"text": _text, "json": _json_lines, "parquet": _parquet}
