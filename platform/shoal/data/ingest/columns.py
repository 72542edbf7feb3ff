"""Chooses the columns of a record, and reads them as a document, a chat or token ids."""

import difflib
import reprlib
from collections.abc import Collection, Mapping
from typing import Any

from shoal.data.chat_template import ChatError
from shoal.data.ingest import chats, token_records
from shoal.data.ingest.chats import Chat
from shoal.data.ingest.records import (
    BadRecord,
    Document,
    Reading,
    Tally,
    TokenRecord,
    Where,
    in_blocks,
)

Record = Document | Chat | TokenRecord
_TEXT, _PAIR, _CHAT = ("text",), ("prompt", "completion"), ("messages",)
_IDS, _SHAREGPT = (token_records.INPUT_IDS,), ("conversations",)
_MAY_BE_JSON = {_CHAT, _IDS, _SHAREGPT}  # lists, which a CSV file holds as text
_COLUMNS_SHOWN = 20


class NoColumn(BadRecord):
    """A record lacks the column to read, or has several that could be meant."""


class RecordParser:
    def __init__(self, reading: Reading, tally: Tally, is_legacy: bool) -> None:
        """With `is_legacy`, a stored run gets the records with which it began."""
        self.reading, self.tally, self.is_legacy = reading, tally, is_legacy
        self._keys: tuple[str, ...] | None = None  # most records have those of the one before
        self._names: tuple[str, ...] = ()
        self._of_table: Collection[str] = ()  # its columns, with those that are not read

    def candidates(self) -> tuple[str, ...]:
        """Returns the names of the columns that may be read."""
        column = self.reading.column or (*_TEXT, *_PAIR, *_CHAT, *_IDS)
        return (column,) if isinstance(column, str) else column

    def columns(self, present: Collection[str]) -> tuple[str, ...]:
        """Returns the name of the one column to read, or those of a prompt and its completion."""
        column = self.reading.column or self._usual_columns(present)
        for name in (names := (column,) if isinstance(column, str) else column):
            if name not in present:
                raise NoColumn(_missing(name, list(present)))
        return names

    def needed(self, present: Collection[str]) -> list[str]:
        """Returns the columns that `parse` looks at, so that a table's others need not be read."""
        names, self._of_table = self.columns(present), set(present)
        wanted = {*names, *chats.VARIABLE_COLUMNS, *token_records.companions(names[-1])}
        return [name for name in dict.fromkeys(present) if name in wanted]

    def parse(self, row: Mapping[str, Any], where: Where) -> Record | None:
        """Returns `None` for an empty record, and raises `BadRecord`."""
        if (keys := tuple(row)) != self._keys:
            self._names, self._keys = self.columns(row), keys
        names, value = self._names, row[self._names[-1]]
        is_text = isinstance(value, str) and names not in _MAY_BE_JSON
        if not is_text and self._is_chat(names, value):
            try:
                return chats.parse_chat(row, names, where)
            except ChatError as error:
                raise BadRecord(str(error)) from None
        if not is_text and (token_records.is_ids(value) or (names == _IDS and not self.is_legacy)):
            record, padding = token_records.parse_ids(row, names, where)
            self.tally.padding += padding
            if len(record.ids):
                return record
        else:
            prompt = _string(names[0], row[names[0]]) if len(names) > 1 else ""
            if (text := _string(names[-1], value)) or prompt:
                by_default = self.reading.with_chats and not self.reading.column
                present = self._of_table or row
                has_more = _CHAT[0] in present or (_IDS[0] in present and not self.is_legacy)
                return Document(in_blocks(text), prompt, by_default and has_more)
        self.tally.empty += 1
        return None

    def reject(self, where: Where, reason: object) -> None:
        self.tally.bad_record(self.reading, where, reason)

    def _is_chat(self, names: tuple[str, ...], value: Any) -> bool:
        if chats.holds_messages(value) or (names == _CHAT and not self.reading.column):
            return True
        is_named_so = names in (_CHAT, _SHAREGPT) and not self.is_legacy
        return is_named_so and chats.holds_messages(chats.decoded(value))

    def _usual_columns(self, present: Collection[str]) -> tuple[str, ...]:
        found: list[tuple[str, ...]] = [_TEXT] if _TEXT[0] in present else []
        if _PAIR[0] in present and _PAIR[1] in present:
            found.append(_PAIR)
        if self.reading.with_chats and not found:  # Shoal 0.1 read the text beside these
            if _CHAT[0] in present:
                found.append(_CHAT)
            if _IDS[0] in present and not self.is_legacy:
                found.append(_IDS)
        if len(found) > 1:
            kinds = ", and also ".join(" and ".join(names) for names in found)
            raise NoColumn(f"it has {kinds}; choose by data.column")
        return found[0] if found else _TEXT


def _missing(name: str, present: list[str]) -> str:
    lacks = f"there is no column {name!r}"
    by_folded = {each.strip().casefold(): each for each in present}
    if close := difflib.get_close_matches(name.casefold(), by_folded, 1):
        return f"{lacks}, but {by_folded[close[0]]!r}; set data.column"
    if _SHAREGPT[0] in present:
        return f"{lacks}; for these ShareGPT chats, set data.column = conversations"
    if {"role", "content"}.issubset(present):
        return f'{lacks}, but those of one message; write each chat as {{"messages": [...]}}'
    if {"instruction", "input", "output"}.issubset(present):
        return (
            f"{lacks}, but Alpaca's; join 'instruction' and 'input' into a new column 'prompt', "
            "and set data.column = [prompt, output]. If 'input' is always empty, set "
            "data.column = [instruction, output]"
        )
    shown = ", ".join(map(reprlib.repr, present[:_COLUMNS_SHOWN]))
    more = ", ..." * (len(present) > _COLUMNS_SHOWN)
    return f"{lacks}, but [{shown}{more}]; set data.column to one, or to a prompt and a completion"


def _string(name: str, value: Any) -> str:
    try:
        if isinstance(value, bytes):
            return value.decode()
        if isinstance(value, str):
            if not value.isascii():
                value.encode()  # JSON can hold half of a surrogate pair
            return value
    except UnicodeError:
        raise BadRecord(f"{name!r} is not valid Unicode; fix or remove it") from None
    found = "null" if value is None else reprlib.repr(value)
    remedy = "fix or remove it"
    if isinstance(value, list | dict):
        remedy = "give each record one text, as pandas' to_json does with orient='records'"
    raise BadRecord(f"{name!r} is {found}, where text belongs; {remedy}")
