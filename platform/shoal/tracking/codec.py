"""Dataclasses as JSON objects that name their class, for pipes and for the journal."""

from collections.abc import Mapping
from typing import Any, get_args


def to_json(record: object) -> dict[str, Any]:
    return {"kind": type(record).__name__, **vars(record)}


class Decoder:
    def __init__(self, union: Any) -> None:
        self._classes = {kind.__name__: kind for kind in get_args(union)}

    def __call__(self, tagged: Mapping[str, Any]) -> Any:
        fields = dict(tagged)
        return self._classes[fields.pop("kind")](**fields)
