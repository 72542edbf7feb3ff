"""Reads the records of JSON Lines, of a JSON array, or of indented objects in a row."""

import json
import re
import reprlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, TextIO

import pydantic_core

from shoal.data.ingest.columns import NoColumn, Record, RecordParser
from shoal.data.ingest.records import BLOCK, BadRecord, Line, Part, Where, share
from shoal.errors import JobError
from shoal.storage.paths import AnyPath
from shoal.storage.text_io import Head, encoding_of, open_bytes, open_text

_SPANS_LINES = re.compile(r'[\ufeff\s]*(\[\s*[{\]"]|\{[ \t]*[\r\n])')
_BETWEEN_VALUES = re.compile(r"[\ufeff\s,\[\]]*")
_LONGEST_TOKEN = 16  # characters, other than a string or a number: "-Infinity", "\ud83d\ude00"
Values = Iterator[tuple[Any, Where]]  # a line that is not JSON gives a `BadRecord` as its value


def read_json(file: AnyPath, head: Head, parser: RecordParser, part: Part) -> Iterator[Record]:
    is_checked = False
    for value, where in _values(file, head, part):
        try:
            if not isinstance(value, dict):
                raise value if isinstance(value, BadRecord) else _no_object(value)
            if (record := parser.parse(value, where)) is not None:
                yield record
        except BadRecord as error:
            if isinstance(error, NoColumn) and not is_checked:
                _check_first_record(file, head, parser)
                is_checked = True
            parser.reject(where, error)


def _check_first_record(file: AnyPath, head: Head, parser: RecordParser) -> None:
    """If even the first record lacks the column, the job is at fault, and skipping is no cure."""
    first, where = next(each for each in _values(file, head, (0, 1)) if isinstance(each[0], dict))
    try:
        parser.columns(first)
    except NoColumn as error:
        lists = (key for key, value in first.items() if _holds_records(value, parser))
        if key := next(lists, None):
            raise JobError(
                f"{where}: the records are inside {key!r}; write one on each line, as "
                f"`jq -c '.[\"{key}\"][]'` does"
            ) from None
        raise JobError(f"{where}: {error}") from None


def _holds_records(value: Any, parser: RecordParser) -> bool:
    if isinstance(value, list) and value and isinstance(value[0], dict):
        with suppress(NoColumn):
            return bool(parser.columns(value[0]))
    return False


def _no_object(value: Any) -> BadRecord:
    return BadRecord(f'it is {reprlib.repr(value)}; write an object, as in {{"text": "..."}}')


def _values(file: AnyPath, head: Head, part: Part) -> Values:
    spans_lines = _SPANS_LINES.match(head.text)
    is_utf8 = encoding_of(head.content) == "utf-8-sig"
    if is_utf8 and not (spans_lines or head.is_compressed):
        yield from _byte_range(file, share(file.stat().st_size, part))
    elif part[0] > 0:
        return
    elif is_utf8 and not spans_lines:
        with open_bytes(file) as stream:
            yield from _lines(file, stream, 0)
    else:
        with open_text(file) as text:
            yield from (
                _stream(file, text) if spans_lines else _lines(file, map(str.encode, text), 0)
            )


def _byte_range(file: AnyPath, span: range) -> Values:
    """Reads the lines that begin in the span."""
    if not span:
        return
    with file.open("rb") as stored:
        start = 0
        if span.start:
            start = stored.seek(span.start - 1) + len(stored.readline(len(span) + 1))
        yield from _lines(file, _take(stored, span.stop - start), start)


def _take(lines: Iterable[bytes], size: int) -> Iterator[bytes]:
    """Yields the lines that begin within `size` bytes."""
    for line in lines if size > 0 else ():
        yield line
        if (size := size - len(line)) <= 0:
            return


def _universal(lines: Iterable[bytes]) -> Iterator[bytes]:
    """A lone carriage return ends a line too."""
    for line in lines:
        if line.find(b"\r") < 0:
            yield line
        else:
            yield from line.splitlines()


def _count_lines(file: AnyPath, size: int) -> int:
    with file.open("rb") as stored:
        return sum(1 for _ in _universal(_take(stored, size)))


def _lines(file: AnyPath, lines: Iterable[bytes], start: int) -> Values:
    for number, line in enumerate(_universal(lines), 1):
        try:
            value = pydantic_core.from_json(line, cache_strings="keys")  # faster than `json`
        except ValueError:
            try:  # `json` accepts more, such as half a surrogate pair in a column that is not read
                if not (text := line.decode().lstrip("\ufeff").strip()):  # `cat` keeps BOMs
                    continue
                value = json.loads(text)
            except UnicodeError:
                value = BadRecord("not UTF-8 text; save the file as UTF-8")
            except (ValueError, RecursionError) as error:
                value = BadRecord(f"{_not_json(error)}; write one whole object on each line")
        yield value, Line(file, number, start, _count_lines)


def _stream(file: AnyPath, text: TextIO) -> Values:
    """Decodes one value at a time, so that only the largest record need fit in memory."""
    decoder, buffer, at, line, number, depth = json.JSONDecoder(), "", 0, 1, 0, 0
    while True:
        between = _BETWEEN_VALUES.match(buffer, at)
        assert between is not None
        at, line = between.end(), line + between[0].count("\n")
        depth += between[0].count("[") - between[0].count("]")
        try:
            value, end = decoder.raw_decode(buffer, at)
        except (json.JSONDecodeError, RecursionError) as error:
            if _may_continue(error) and (more := text.read(max(BLOCK, len(buffer) - at))):
                buffer, at = buffer[at:] + more, 0
                continue
            if at == len(buffer) and depth == 0:
                return
            line += buffer.count("\n", at, getattr(error, "pos", at))
            cause = "cut short" if _may_continue(error) else _not_json(error)
            raise JobError(f"{file}, line {line}: {cause}; fix it, or copy it again") from None
        number += 1
        yield value, f"{file}, line {line}, record {number}"
        at, line = end, line + buffer.count("\n", at, end)


def _may_continue(error: Exception) -> bool:
    """Returns whether decoding may have failed only because the buffer ended."""
    return isinstance(error, json.JSONDecodeError) and (
        error.msg.startswith("Unterminated string") or len(error.doc) - error.pos < _LONGEST_TOKEN
    )


def _not_json(error: Exception) -> str:
    return f"not JSON ({str(getattr(error, 'msg', error)).removesuffix(' starting at')})"
