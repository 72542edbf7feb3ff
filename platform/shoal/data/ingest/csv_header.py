"""Finds a CSV file's delimiter and header in its first lines, and columns by their names."""

import difflib
import re
import unicodedata
from collections.abc import Collection, Sequence
from itertools import islice
from typing import NamedTuple

from shoal.data.ingest.csv_rows import ONE_COLUMN, Lines, Row, is_number, read_rows

_DELIMITERS = ("\t", ",", ";", "|", ONE_COLUMN)
_SEP_LINE = re.compile(r'"?sep=([\t -~])"?[,;\s]*', re.IGNORECASE)  # Excel's
_ROWS_SEARCHED = 50


class Layout(NamedTuple):
    delimiter: str
    names: list[str]
    header_line: int | None  # None if the file has no header
    title_rows: int = 0  # rows of text above the header
    first_line: int = 1  # after any `sep=` line
    unknown_header: int | None = None  # a line that seems to name the columns otherwise


class BadHeader(Exception):
    pass


def fold(name: str) -> str:
    """Returns what is left of a column's name without letter case and spacing."""
    return re.sub(r"[\s_\ufeff-]+", "", unicodedata.normalize("NFKC", name).casefold())


def matching(header: Sequence[str], name: str) -> list[int]:
    exact = [n for n, other in enumerate(header) if other == name]
    return exact or [n for n, other in enumerate(header) if fold(other) == fold(name)]


def find_column(header: Sequence[str], name: str) -> int:
    if len(found := matching(header, name)) > 1:
        raise BadHeader(f"two columns are called {name!r}; rename one")
    if not found:
        close = difflib.get_close_matches(name, header, 1)
        hint = f"did you mean {close[0]!r}?" if close else f"it has {str(header)[:300]}."
        raise BadHeader(f"there is no column {name!r}; {hint}")
    return found[0]


def find_layout(start: list[str], given: Sequence[str] | None, wanted: Collection[str]) -> Layout:
    """`start` has the file's first lines, and `given` is `data.column_names`."""
    declared = _SEP_LINE.fullmatch(start[0]) if start else None
    samples = {}
    for delimiter in [declared[1]] if declared else _DELIMITERS:
        rows = islice(read_rows(Lines(start), delimiter), bool(declared), None)
        samples[delimiter] = [*islice((row for row in rows if not row.is_blank), _ROWS_SEARCHED)]
    if any(not rows for rows in samples.values()):
        return Layout(",", [], None, first_line=len(start) + 1)
    if not given:
        return _best_header(samples, wanted)[1]
    searched = samples if len(given) > 1 else {key: rows[:1] for key, rows in samples.items()}
    matches, layout = _best_header(searched, given)
    if 2 * matches > len(given):  # a job may mix files with and without a header
        return layout
    delimiter = max(samples, key=lambda key: _fit(samples[key], len(given)))
    if len(given) == 1 and not declared:
        delimiter = ONE_COLUMN
    first, *others = samples[delimiter]
    unknown = first.line if _heads_numbers(first, others) else None
    return Layout(delimiter, list(given), None, 0, 1 + bool(declared), unknown)


def _best_header(samples: dict[str, list[Row]], wanted: Collection[str]) -> tuple[int, Layout]:
    """Picks the row with the most wanted names, or else the first, and counts those names."""
    folded = {*map(fold, wanted)}

    def score(place: tuple[str, int]) -> tuple[int, bool, int, int]:
        delimiter, number = place
        cells, *below = (row.cells for row in samples[delimiter][number : number + 2])
        matches = len(folded.intersection(fold(cell) for cell in cells if len(cell) < 200))
        heads_table = len(cells) > 1 and all(len(other) == len(cells) for other in below)
        width = len(cells) if len(cells) > 1 else delimiter == ONE_COLUMN
        return matches, heads_table and bool(matches), -samples[delimiter][number].line, width

    best = max(((key, n) for key, rows in samples.items() for n in range(len(rows))), key=score)
    row = samples[best[0]][best[1]]
    names = [cell.strip().lstrip("\ufeff") for cell in row.cells]
    return score(best)[0], Layout(best[0], names, row.line, title_rows=best[1])


def _fit(rows: list[Row], width: int) -> tuple[float, int]:
    fitting = sum(len(row.cells) == width and not row.fault for row in rows)
    narrowest = min(len(row.cells) for row in rows)  # so that an error gives the file's true width
    return fitting / len(rows), narrowest


def _heads_numbers(first: Row, others: list[Row]) -> bool:
    if not others or any(is_number(cell) or not cell.strip() for cell in first.cells):
        return False
    columns = zip(*(row.cells for row in others), strict=False)
    return len(first.cells) > 1 and any(all(map(is_number, column)) for column in columns)
