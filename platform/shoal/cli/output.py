"""Prints figures as JSON or as a plain table."""

import math
from typing import Any


def finite(row: dict[str, Any]) -> dict[str, Any]:
    """JSON has no NaN or infinity, so they become null."""
    return {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in row.items()}


def table(sets: list[dict[str, Any]]) -> str:
    def cell(value: Any) -> str:
        return (
            value if isinstance(value, str) else format(value, "," if type(value) is int else ".4f")
        )

    rows = [[*sets[0]], *([*map(cell, each.values())] for each in sets)]
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join(
        "  ".join([name.ljust(first), *map(str.rjust, figures, widths)]) for name, *figures in rows
    )
