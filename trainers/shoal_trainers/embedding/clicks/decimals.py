"""Rewrites numbers as spreadsheets show them, such as `1.234,5` or `1,234.5`, to plain ones."""

from collections.abc import Mapping

import pyarrow as pa
import pyarrow.compute as pc

_OTHER = {".": ",", ",": "."}
_SPACES = "'\u2019 \u00a0\u202f"  # they group digits whichever the decimal mark is
_UNPLAIN = f"[,\u2212{_SPACES}]|[.].*[.]"
_AMBIGUOUS = r"^[-+]?[1-9]\d{0,2}[.,]\d{3}$"


class AmbiguousNumber(Exception):
    def __init__(self, column: str, row: int, text: str) -> None:
        super().__init__(
            f"in {text!r}, the mark may set off decimals or thousands; set model.decimal to the "
            "file's decimal mark, '.' or ','"
        )
        self.column, self.row = column, row


class Decimals:
    """Learns one file's decimal mark from its numbers that can be read in only one way."""

    def __init__(self, declared: str | None) -> None:
        self._declared = declared
        self._seen: set[str] = set()

    def plain(
        self, columns: Mapping[str, pa.Array], separators: Mapping[str, str], delimiter: str | None
    ) -> dict[str, pa.Array]:
        """Returns the columns that change. Those in `separators` hold lists of numbers."""
        texts, lists = {}, {}
        for name, cells in columns.items():
            if cells.type not in (pa.string(), pa.large_string()):
                continue
            if name in separators:
                lists[name] = pc.split_pattern(cells.cast(pa.string()), separators[name])
                cells = lists[name].values
            # Most columns have no mark at all, or points that are known to be decimal.
            is_plain = self._seen == {"."} and self._declared != ","
            if _has(cells, _UNPLAIN if is_plain else rf"\.|{_UNPLAIN}"):
                texts[name] = pc.replace_substring(pc.utf8_trim_whitespace(cells), "\u2212", "-")
                self._learn(texts[name])
        changed = {}
        for name, values in texts.items():
            marks = self._marks(values, delimiter)
            if len(marks) > 1 and (at := pc.index(_match(values, _AMBIGUOUS), True).as_py()) >= 0:
                row = pc.list_parent_indices(lists[name])[at].as_py() if name in lists else at
                raise AmbiguousNumber(name, row, values[at].as_py())
            changed[name] = _rewritten(values, marks[0])
            if name in lists:
                parts = pa.ListArray.from_arrays(lists[name].offsets, changed[name])
                changed[name] = pc.binary_join(parts, separators[name])
        return changed

    def _learn(self, values: pa.Array) -> None:
        for mark in {*_OTHER} - self._seen:
            fitting = values.filter(_match(values, _written(mark)))
            if pc.any(pc.invert(_match(fitting, _written(_OTHER[mark])))).as_py():
                self._seen.add(mark)

    def _marks(self, values: pa.Array, delimiter: str | None) -> list[str]:
        """Returns the marks that may be the decimal one in `1,234` or `1.234`."""
        if self._declared:
            return [self._declared]
        if len(self._seen) == 1:
            return [*self._seen]
        # Semicolons come from countries that write one thousand as 1.000.
        if self._seen or delimiter == ";" or _has(values, ","):
            return [".", ","]
        if _has(values, _AMBIGUOUS):
            self._seen.add(".")  # a decimal comma further on must not change their meaning
        return ["."]


def _written(mark: str) -> str:
    """Returns a pattern for the numbers that have this decimal mark, or could have it."""
    grouped = rf"[1-9]\d{{0,2}}([{_OTHER[mark]}{_SPACES}]\d{{3}})+"
    return rf"^[-+]?({grouped}|\d*)([{mark}]\d+)?([eE][-+]?\d+)?$"


def _rewritten(values: pa.Array, mark: str) -> pa.Array:
    if mark == "." and not _has(values, _UNPLAIN):
        return values
    result = values
    for each in (_OTHER[mark], mark):  # where both fit, the last one holds
        ungrouped = pc.replace_substring_regex(values, f"[{_OTHER[each]}{_SPACES}]", "")
        plain = pc.replace_substring(ungrouped, ",", ".")
        result = pc.if_else(_match(values, _written(each)), plain, result)
    return result


def _match(values: pa.Array, pattern: str) -> pa.Array:
    return pc.match_substring_regex(values, pattern)


def _has(values: pa.Array, pattern: str) -> bool:
    return bool(pc.any(_match(values, pattern)).as_py())
