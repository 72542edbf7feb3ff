"""Converts dataclasses to and from JSON objects that name their class in `kind`."""

from collections.abc import Mapping
from functools import cache
from typing import Any, get_args

from pydantic import TypeAdapter, ValidationError

_adapter = cache(TypeAdapter)  # built on first use, to keep imports quick


def to_json(record: object) -> dict[str, Any]:
    return {"kind": type(record).__name__, **vars(record)}


class Decoder:
    """Decodes the members of a union of dataclasses, including those that a newer Shoal wrote.

    Unknown fields are dropped. A record of an unknown kind, or with an unknown value in a
    `Literal` field, decodes to None.
    """

    def __init__(self, union: Any) -> None:
        self._classes = {kind.__name__: kind for kind in get_args(union)}

    def __call__(self, record: Mapping[str, Any]) -> Any:
        if (kind := self._classes.get(record["kind"])) is None:
            return None
        try:
            return _adapter(kind).validate_python(record)
        except ValidationError as error:
            if all(detail["type"] == "literal_error" for detail in error.errors()):
                return None
            raise
