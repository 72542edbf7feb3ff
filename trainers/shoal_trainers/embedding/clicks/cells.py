"""Converts a column's cells to labels, numbers and ids.

A value means the same in Parquet as written out in CSV, so its text defines it. PyArrow converts
plain numbers and ids in bulk. Python parses the rest, once for each distinct value.
"""

import hashlib
import math
import re
import unicodedata
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shoal_trainers.embedding.config import Column, TableConfig

_MISSING = {"", "na", "n/a", "nan", "null"}
_INTEGER = re.compile(r"([+-]?\d+)(\.0*)?")  # pandas writes a column with gaps as 3.0
_LABELS = {"0": 0, "false": 0, "1": 1, "true": 1}
_FLOAT32_MAX = float(np.finfo(np.float32).max)
_TEXT_TYPES = (pa.string(), pa.large_string())
# Text that PyArrow and Python read as the same number.
_PLAIN_NUMBER = r"^-?[0-9]{1,30}(\.[0-9]{1,30})?([eE][-+]?[0-9]{1,2})?$"
_PLAIN_ID = r"^[0-9]{1,15}(\.0{1,15})?$"


class BadCell(Exception):
    """The complaint is about the first of `rows`, which all have a bad cell."""

    def __init__(self, rows: np.ndarray, complaint: str) -> None:
        super().__init__(complaint)
        self.rows, self.row = rows, int(rows[0])


class _Converter(NamedTuple):
    dtype: type[np.generic]
    parse: Callable[[str], Any]  # raises ValueError
    cast: Callable[[pa.Array], np.ndarray] | None = None  # in bulk; NaN leaves a value to `parse`


def labels(cells: pa.Array) -> np.ndarray:
    return _convert(cells, np.arange(len(cells)), _Converter(np.float32, _parse_label))


def numbers(cells: pa.Array) -> np.ndarray:
    """Returns the cells as float32, with NaN for the missing ones."""
    converter = _Converter(np.float32, _parse_number, _cast_numbers)
    return _convert(cells, np.arange(len(cells)), converter)


def ids(cells: pa.Array, column: Column, table: TableConfig, separator: str) -> np.ndarray:
    """Returns table rows of shape [examples, max_ids], with -1 for padding."""
    cast = None if table.hashed else partial(_cast_ids, column, table)
    converter = _Converter(np.int32, partial(_parse_id, column, table), cast)
    return _bags(cells, column, separator, converter, -1)


def weights(cells: pa.Array, column: Column, separator: str, ids: np.ndarray) -> np.ndarray:
    """Returns a weight for each of `ids`, with 0 for padding."""
    converter = _Converter(np.float32, _parse_number, _cast_numbers)
    found = _bags(cells, column, separator, converter, np.nan)
    if (lacking := np.isnan(found) & (ids >= 0)).any():
        raise BadCell(np.flatnonzero(lacking.any(1)), f"an id of {column.column!r} has no weight")
    if column.padding_id is None and (spare := ~np.isnan(found) & (found != 0) & (ids < 0)).any():
        raise BadCell(np.flatnonzero(spare.any(1)), f"a weight has no id in {column.column!r}")
    if (found < 0).any() and column.combiner == "mean":
        raise BadCell(np.flatnonzero((found < 0).any(1)), "a mean takes no negative weight")
    return np.where(ids >= 0, found, 0)


def _bags(
    cells: pa.Array, column: Column, separator: str, converter: _Converter, padding: float
) -> np.ndarray:
    """Converts cells that are lists, or separated text, to an array of [examples, max_ids]."""
    cells = cells.dictionary_decode() if pa.types.is_dictionary(cells.type) else cells
    if cells.type in _TEXT_TYPES and column.max_ids > 1:
        bracketed = pc.match_substring_regex(cells, r"^\s*\[.*\]\s*$")
        if len(rows := pc.indices_nonzero(bracketed).to_numpy()):
            raise BadCell(rows, f"write a list without brackets, as in 3{separator}7")
        cells = pc.split_pattern(cells, separator)
    values, rows = cells, np.arange(len(cells))
    if hasattr(cells.type, "value_type"):
        lengths = pc.list_value_length(cells).fill_null(0).to_numpy()
        values, rows = cells.flatten(), np.repeat(rows, lengths)
    found = _convert(values, rows, converter)
    positions = np.arange(len(rows)) - np.searchsorted(rows, rows)
    present = (found != padding) & ~np.isnan(found)
    if (beyond := present & (positions >= column.max_ids)).any():
        longest = np.where(present, positions, 0).argmax()
        raise BadCell(
            np.append(rows[longest], rows[beyond]),
            f"it has {positions[longest] + 1} values, and max_ids = {column.max_ids}; raise that",
        )
    bags = np.full((len(cells), column.max_ids), padding, converter.dtype)
    bags[rows[present], positions[present]] = found[present]
    return bags


def _convert(values: pa.Array, rows: np.ndarray, converter: _Converter) -> np.ndarray:
    """Converts single values. `rows` has each one's row in the file's batch, for errors."""
    if not len(values):
        return np.zeros(0, converter.dtype)
    if pa.types.is_nested(values.type):
        raise BadCell(rows, f"it holds {values.type}, where single values belong")
    if converter.cast is None or (unparsed := np.isnan(plain := converter.cast(values))).all():
        return _parse_distinct(values, rows, converter)
    found = np.where(unparsed, 0, plain).astype(converter.dtype)
    found[unparsed] = _parse_distinct(values.filter(unparsed), rows[unparsed], converter)
    return found


def _cast(values: pa.Array, pattern: str) -> np.ndarray:
    """Returns numeric values, and text that matches `pattern`, as float64. All else is NaN."""
    if values.type in _TEXT_TYPES:
        values = pc.if_else(pc.match_substring_regex(values, pattern), values, None)
    elif not (pa.types.is_integer(values.type) or values.type in (pa.float32(), pa.float64())):
        return np.full(len(values), np.nan)
    return values.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)


def _cast_numbers(values: pa.Array) -> np.ndarray:
    found = _cast(values, _PLAIN_NUMBER)
    return np.where(np.abs(found) <= _FLOAT32_MAX, found, np.nan)


def _cast_ids(column: Column, table: TableConfig, values: pa.Array) -> np.ndarray:
    found = _cast(values, _PLAIN_ID)
    is_row = (found >= 0) & (found < table.rows) & (found == np.floor(found))
    if column.padding_id is not None and 0 <= column.padding_id < table.rows:
        is_row &= found != column.padding_id
    return np.where(is_row, found, np.nan)


def _parse_distinct(values: pa.Array, rows: np.ndarray, converter: _Converter) -> np.ndarray:
    encoded = values.dictionary_encode(null_encoding="encode")
    codes = encoded.indices.fill_null(len(encoded.dictionary)).to_numpy()
    distinct = [*encoded.dictionary.to_pylist(), None]
    found = np.zeros(len(distinct), converter.dtype)
    complaints = {}
    for code in np.unique(codes):
        try:
            found[code] = converter.parse(_text(distinct[code]))
        except ValueError as error:
            complaints[code] = str(error)
    if complaints:
        is_bad = np.isin(codes, list(complaints))
        raise BadCell(rows[is_bad], complaints[codes[is_bad][0]])
    return found[codes]


def _text(value: Any) -> str:
    if value is None or value != value:
        return ""
    text = value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)
    return unicodedata.normalize("NFC", text.strip())


def _parse_label(text: str) -> int:
    integer = _INTEGER.fullmatch(text)
    if (label := _LABELS.get(integer[1] if integer else text.lower())) is None:
        raise ValueError(f"{text[:80]!r} is not a label; write 0 or 1")
    return label


def _parse_number(text: str) -> float:
    if text.lower() in _MISSING:
        return math.nan
    try:
        number = float(_LABELS.get(text.lower(), text))
    except ValueError:
        raise ValueError(f"{text[:80]!r} is not a number; write it as 1234.5") from None
    if not abs(number) <= _FLOAT32_MAX:
        raise ValueError(f"{text[:80]} is too large for float32")
    return number


def _parse_id(column: Column, table: TableConfig, text: str) -> int:
    integer, key = _INTEGER.fullmatch(text), f"model.tables.{table.name}"
    if not text or (integer and int(integer[1]) == column.padding_id):
        return -1
    if table.hashed:
        digest = hashlib.blake2b((integer[1] if integer else text).encode(), digest_size=8).digest()
        return int.from_bytes(digest) % table.rows
    if text.lower() in _MISSING:
        return -1
    if not integer:
        raise ValueError(f"{text[:80]!r} is not an id; for other values set {key}.hashed: true")
    if (row := int(integer[1])) < 0:
        raise ValueError(f"the id {row} is negative; set padding_id, or {key}.hashed: true")
    if row >= table.rows:
        raise ValueError(
            f"the id {row} is past {key}.rows = {table.rows}; raise that, or set hashed: true"
        )
    return row
