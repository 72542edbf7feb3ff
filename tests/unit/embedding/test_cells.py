"""PyArrow's bulk conversion gives exactly what parsing each cell's text in Python gives."""

import numpy as np
import pyarrow as pa
import pytest

from shoal_trainers.embedding.clicks import cells
from shoal_trainers.embedding.config import Column, TableConfig

TEXTS = ["7", "007", "3.0", "3.", "3.5", "-0", "+4", " 5 ", "1e1", "1E-45", "1e39", "1_0", "٣"]
TEXTS += ["", "NA", "inf", "true", "0x10", "-1", "10", "99", "16777217", "0.1", "9" * 30, None]
COLUMNS = [pa.array(["2", text]) for text in TEXTS] + [
    pa.array([2, None, 0, 7], pa.int8()),
    pa.array([2, 2**64 - 1], pa.uint64()),
    pa.array([2, -1, 2**53 + 2**29 + 1]),
    pa.array([0.0, -0.0, 2.0, None, float("nan")]),
    pa.array([2.0, 0.1, float("inf")], pa.float32()),
    pa.array([2.0, 1e300]),
    pa.array([True, None]),
    pa.array([], pa.string()),
]


def outcomes(column):
    table = TableConfig(name="items", rows=10)
    conversions = [lambda: cells.numbers(column)] + [
        lambda padding=padding: cells.ids(
            column, Column(column="c", table="items", padding_id=padding), table, "|"
        )
        for padding in (None, 7, -1)
    ]
    for convert in conversions:
        try:
            yield convert().tobytes()  # the data's fingerprint is of these bytes
        except cells.BadCell as error:
            yield error.row, str(error)


@pytest.mark.parametrize("column", COLUMNS, ids=lambda column: ascii(column.to_pylist()))
def test_the_bulk_conversion_changes_no_value_and_no_error(column, monkeypatch):
    in_bulk = list(outcomes(column))
    monkeypatch.setattr(cells, "_cast", lambda values, _: np.full(len(values), np.nan))
    assert in_bulk == list(outcomes(column))


@pytest.mark.parametrize("kind", [pa.int64(), pa.float64(), pa.string(), pa.large_string()])
def test_plain_values_are_not_parsed_in_python(kind, monkeypatch):
    monkeypatch.setattr(cells, "_text", lambda value: pytest.fail(f"{value!r} was parsed"))
    column, table = pa.array(range(1000)).cast(kind), TableConfig(name="items", rows=1000)
    found = cells.ids(column, Column(column="c", table="items"), table, "|")
    assert cells.numbers(column).tolist() == found.ravel().tolist() == [*range(1000)]
