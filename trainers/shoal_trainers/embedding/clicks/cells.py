"""A column's cells as numbers. A value means the same in Parquet as written out in CSV."""

import hashlib
import math
import re
import unicodedata
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shoal_trainers.embedding.config import Column, TableConfig

_MISSING = {"", "na", "n/a", "nan", "null"}
_WHOLE = re.compile(r"([+-]?\d+)(\.0*)?")  # pandas writes a column with gaps as 3.0
_LABELS = {"0": 0, "false": 0, "1": 1, "true": 1}
_LARGEST = float(np.finfo(np.float32).max)


class BadCell(Exception):
    def __init__(self, row: int, complaint: str) -> None:
        super().__init__(complaint)
        self.row = row


def labels(cells: pa.Array) -> np.ndarray:
    return _converted(cells, np.arange(len(cells)), _label, np.float32)


def numbers(cells: pa.Array) -> np.ndarray:
    """Missing ones are 0."""
    return np.nan_to_num(_converted(cells, np.arange(len(cells)), _number, np.float32))


def ids(cells: pa.Array, column: Column, table: TableConfig, separator: str) -> np.ndarray:
    """[row, max_ids], with -1 for padding."""
    return _bags(cells, column, separator, partial(_row_of, column, table), np.int32(-1))


def weights(cells: pa.Array, column: Column, separator: str, ids: np.ndarray) -> np.ndarray:
    found = _bags(cells, column, separator, _number, np.float32(np.nan))
    if (lacking := np.isnan(found) & (ids >= 0)).any():
        raise BadCell(int(lacking.any(1).argmax()), f"an id of {column.column!r} has no weight")
    if column.padding_id is None and (spare := ~np.isnan(found) & (found != 0) & (ids < 0)).any():
        raise BadCell(int(spare.any(1).argmax()), f"a weight has no id in {column.column!r}")
    if (found < 0).any() and column.combiner == "mean":
        raise BadCell(int((found < 0).any(1).argmax()), "a mean takes no negative weight")
    return np.where(ids >= 0, found, 0)


def _bags(
    cells: pa.Array, column: Column, separator: str, convert: Callable[[str], Any], padding: Any
) -> np.ndarray:
    cells = cells.dictionary_decode() if pa.types.is_dictionary(cells.type) else cells
    if cells.type in (pa.string(), pa.large_string()) and column.max_ids > 1:
        bracketed = pc.match_substring_regex(cells, r"^\s*\[.*\]\s*$")
        if (row := pc.index(bracketed, True).as_py()) >= 0:
            raise BadCell(row, f"write a list without brackets, as in 3{separator}7")
        cells = pc.split_pattern(cells, separator)
    values, rows = cells, np.arange(len(cells))
    if hasattr(cells.type, "value_type"):
        lengths = pc.list_value_length(cells).fill_null(0).to_numpy()
        values, rows = cells.flatten(), np.repeat(rows, lengths)
    found = _converted(values, rows, convert, padding.dtype)
    places = np.arange(len(rows)) - np.searchsorted(rows, rows)
    held = (found != padding) & ~np.isnan(found)
    if (beyond := held & (places >= column.max_ids)).any():
        longest = np.where(held, places, 0).argmax()
        raise BadCell(
            int(rows[longest]),
            f"it has {places[longest] + 1} values, and max_ids = {column.max_ids}; raise that",
        )
    bags = np.full((len(cells), column.max_ids), padding)
    bags[rows[held & ~beyond], places[held & ~beyond]] = found[held & ~beyond]
    return bags


def _converted(
    values: pa.Array, rows: np.ndarray, convert: Callable[[str], Any], dtype: Any
) -> np.ndarray:
    """Each distinct value is converted once, from its text."""
    if pa.types.is_nested(values.type):
        raise BadCell(0, f"it holds {values.type}, where single values belong")
    coded = values.dictionary_encode(null_encoding="encode")
    codes = coded.indices.fill_null(len(coded.dictionary)).to_numpy()
    distinct = [*coded.dictionary.to_pylist(), None]
    found = np.zeros(len(distinct), dtype)
    for code, first in zip(*np.unique(codes, return_index=True), strict=True):
        try:
            found[code] = convert(_text(distinct[code]))
        except ValueError as error:
            raise BadCell(int(rows[first]), str(error)) from None
    return found[codes]


def _text(value: Any) -> str:
    if value is None or value != value:
        return ""
    text = value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)
    return unicodedata.normalize("NFC", text.strip())


def _label(text: str) -> int:
    whole = _WHOLE.fullmatch(text)
    if (label := _LABELS.get(whole[1] if whole else text.lower())) is None:
        raise ValueError(f"{text[:80]!r} is no label; write 0 or 1")
    return label


def _number(text: str) -> float:
    if text.lower() in _MISSING:
        return math.nan
    try:
        number = float(_LABELS.get(text.lower(), text))
    except ValueError:
        raise ValueError(f"{text[:80]!r} is no number; write it as 1234.5") from None
    if not abs(number) <= _LARGEST:
        raise ValueError(f"{text[:80]} is too large for float32")
    return number


def _row_of(column: Column, table: TableConfig, text: str) -> int:
    whole, about = _WHOLE.fullmatch(text), f"model.tables.{table.name}"
    if not text or (whole and int(whole[1]) == column.padding_id):
        return -1
    if table.hashed:
        digest = hashlib.blake2b((whole[1] if whole else text).encode(), digest_size=8).digest()
        return int.from_bytes(digest) % table.rows
    if text.lower() in _MISSING:
        return -1
    if not whole:
        raise ValueError(f"{text[:80]!r} is no id; for other values set {about}.hashed: true")
    if (row := int(whole[1])) < 0:
        raise ValueError(f"the id {row} is negative; set padding_id, or {about}.hashed: true")
    if row >= table.rows:
        raise ValueError(
            f"the id {row} is past {about}.rows = {table.rows}; raise that, or set hashed: true"
        )
    return row
