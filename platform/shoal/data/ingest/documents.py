"""Reads the documents and chats in a file of text, JSON Lines or Parquet."""

import difflib
import json
import re
import reprlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from shoal.data.chat_template import ChatError
from shoal.data.ingest import chats
from shoal.data.ingest.chats import Chat
from shoal.data.ingest.files import kind_of
from shoal.errors import JobError, first_line
from shoal.job.data import Columns
from shoal.storage.paths import AnyPath
from shoal.storage.text_io import open_text

BLOCK = 1 << 17  # characters
_TEXT, _PAIR, _CHAT = ("text",), ("prompt", "completion"), ("messages",)
_BATCH_ROWS = 256


class Document(NamedTuple):
    blocks: Iterable[str]  # lazy: consume them before the next document
    prompt: str = ""  # it comes first, and carries no loss
    beside_chat: bool = False  # its record has `messages` too, and no `column` says which is meant


class _BadRecord(Exception):
    pass


@dataclass(frozen=True)
class _Layout:
    """Which columns of a record are read, and as what."""

    column: Columns | None
    with_chats: bool

    def columns(self, present: Collection[str]) -> tuple[str, ...]:
        """Returns the name of the one column to read, or those of a prompt and its completion."""
        column = self.column or self._usual_columns(present)
        for name in (names := (column,) if isinstance(column, str) else column):
            if name not in present:
                close = difflib.get_close_matches(name, present, 1)
                has = repr(close[0]) if close else reprlib.repr(list(present))
                raise _BadRecord(f"there is no column {name!r}, but {has}; set data.column")
        return names

    def read(self, record: Mapping[str, Any], where: str) -> Iterator[Document | Chat]:
        names = self.columns(record)
        if chats.holds_messages(record[names[-1]]) or (names == _CHAT and not self.column):
            yield chats.parse_chat(record, names, where)
            return
        *prompt, text = (_string(name, record[name]) for name in names)
        if text or any(prompt):
            beside_chat = self.with_chats and not self.column and _CHAT[0] in record
            yield Document(in_blocks(text), "".join(prompt), beside_chat)

    def _usual_columns(self, present: Collection[str]) -> tuple[str, ...]:
        found = [names for names in (_TEXT, _PAIR) if all(name in present for name in names)]
        if len(found) > 1:
            kinds = ", and also ".join(" and ".join(names) for names in found)
            raise _BadRecord(f"it has {kinds}; choose by data.column")
        if found:
            return found[0]
        return _CHAT if self.with_chats and _CHAT[0] in present else _TEXT


def read_documents(
    file: AnyPath, column: Columns | None, with_chats: bool
) -> Iterator[Document | Chat]:
    """Yields the file's records, leaving out empty documents.

    Unless `with_chats` is set, a column of `messages` is read only if `column` names it.
    """
    return _READERS[kind_of(file)](file, _Layout(column, with_chats))


def _text(file: AnyPath, layout: _Layout) -> Iterator[Document]:
    def blocks() -> Iterator[str]:
        with open_text(file) as text:
            while block := text.read(BLOCK) + text.readline(BLOCK):
                if "\0" in block:
                    raise JobError(f"{file}: holds NUL bytes, so is not text; save it as UTF-8")
                yield block

    with open_text(file) as text:
        start = text.readline(BLOCK)
    with suppress(_BadRecord):
        layout.columns(_parsed(start))
        raise JobError(f"{file}: it holds JSON records; end its name with .jsonl")
    if layout.column and re.search(r"\.[ct]sv\b", file.name.lower()):
        raise JobError(f"{file}: data.column reads JSON Lines and Parquet; convert it to either")
    return iter([Document(blocks())] if start else [])


def _json_lines(file: AnyPath, layout: _Layout) -> Iterator[Document | Chat]:
    with open_text(file) as text:
        for number, line in enumerate(text, 1):
            where = f"{file}, line {number}"
            try:
                if line := line.lstrip("\ufeff").strip():  # concatenated files keep BOMs
                    yield from layout.read(_parsed(line), where)
            except (_BadRecord, ChatError) as error:
                raise JobError(f"{where}: {error}") from None


def _parsed(line: str) -> dict[str, Any]:
    if line.startswith("["):
        raise _BadRecord("it is a JSON array; write one object on each line, as `jq -c '.[]'` does")
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        reason = getattr(error, "msg", error)
        raise _BadRecord(f"not JSON ({reason}); write one whole object on each line") from None
    if not isinstance(record, dict):
        raise _BadRecord('write one object on each line, as in {"text": "..."}')
    return record


def _parquet(file: AnyPath, layout: _Layout) -> Iterator[Document | Chat]:
    import pyarrow.parquet

    row = 0
    try:
        with file.open("rb") as stored:
            # Without a buffer it would read a row group whole, which may be all of the file.
            table = pyarrow.parquet.ParquetFile(stored, buffer_size=1 << 20, pre_buffer=False)
            present = table.schema_arrow.names
            read = {
                *layout.columns(present),
                *{*_CHAT, *chats.VARIABLE_COLUMNS}.intersection(present),
            }
            for batch in table.iter_batches(_BATCH_ROWS, columns=read, use_threads=False):
                for record in batch.to_pylist():
                    row += 1
                    yield from layout.read(record, f"{file}, row {row}")
    except (_BadRecord, ChatError) as error:
        raise JobError(f"{file}{f', row {row}' * bool(row)}: {error}") from None
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        reason = first_line(error)
        raise JobError(f"{file}: not readable as Parquet ({reason}); copy it again") from None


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
