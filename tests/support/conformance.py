"""The losses and gradient norms that PyTorch gets for the cases in tests/conformance."""

import json

import pytest

from support.jobs import CONFORMANCE
from support.tiers import long

TOLERANCE = {"loss/lm": 1e-4, "loss/indexer": 1e-4, "grad_norm": 1e-3}


def in_tiers(cases):
    """Leaves one dense and one sparse model in `make test`, and the others to `make test-long`."""
    return [case if case in ("llama", "deepseek-v32") else long(case) for case in cases]


def assert_conforms(case, rows, cases=CONFORMANCE):
    expected = json.loads((cases / case / "expected.json").read_text())["steps"]
    for row, wanted in zip(rows, expected, strict=True):
        assert (row["step"], row["stage"]) == (wanted["step"], wanted["stage"])
        assert row.keys() & TOLERANCE.keys() == wanted.keys() & TOLERANCE.keys()
        for key in wanted.keys() & TOLERANCE.keys():
            assert row[key] == pytest.approx(wanted[key], rel=TOLERANCE[key]), (row["step"], key)
