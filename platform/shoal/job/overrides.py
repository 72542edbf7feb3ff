"""Edits to a job while it is still plain dictionaries and lists."""

from collections.abc import Iterator, Mapping
from typing import Any

from shoal.errors import JobError


def merged(base: Any, over: Any) -> Any:
    """Blocks merge key by key; anything else in `over` replaces what `base` has."""
    if not (isinstance(base, dict) and isinstance(over, dict)):
        return over
    return base | {key: merged(base.get(key), value) for key, value in over.items()}


def diff(base: dict[str, Any], whole: dict[str, Any]) -> dict[str, Any]:
    """Returns the smallest tree that gives `whole` when it is merged into `base`."""
    rest = {key: value for key, value in whole.items() if (key, value) not in base.items()}
    for key, value in list(rest.items()):
        if isinstance(value, dict) and isinstance(base.get(key), dict):
            rest[key] = diff(base[key], value)
    return {key: value for key, value in rest.items() if value != {}}


def with_value(tree: Any, dotted_key: str, value: Any) -> Any:
    """Returns a copy of `tree` with one key set. A list item is addressed by index or `name`."""

    def assign(node: Any, parts: list[str], parent: str) -> Any:
        if not parts:
            return merged(node, value)
        part, *rest = parts
        if isinstance(node, list):
            index = _find_item(node, part, dotted_key)
            return [*node[:index], assign(node[index], rest, part), *node[index + 1 :]]
        if parent == "slices" and isinstance(node, int):
            node = {"min": node, "max": node}
        if not isinstance(node, dict | None):
            raise JobError(f"{dotted_key}: {parent} is {node!r}, which has no keys; set it whole")
        node = node or {}
        return node | {part: assign(node.get(part), rest, part)}

    return assign(tree, dotted_key.split("."), "the job")


def _find_item(items: list[Any], part: str, dotted_key: str) -> int:
    names = [item.get("name") if isinstance(item, dict) else None for item in items]
    if part.isdecimal() and len(part) < 10 and int(part) < len(items):
        return int(part)
    if part in names:
        return names.index(part)
    raise JobError(
        f"{dotted_key}: the list has no item {part}; use a number from 0 to {len(items) - 1}"
        + "".join(f", or {name}" for name in names if name)
    )


def dotted_values(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields each value that is set, under its dotted key. A list counts as one value."""
    for name, value in tree.items():
        if isinstance(value, Mapping):
            yield from dotted_values(value, f"{prefix}{name}.")
        elif value is not None:
            yield f"{prefix}{name}", value
