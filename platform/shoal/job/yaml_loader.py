"""Loads job files with a restricted YAML schema.

Only decimal numbers, `true`, `false` and `null` are typed: `1e-3` is a number and `010` is ten,
while `yes`, `0x10`, dates and all keys stay text. Duplicate keys are errors, and size and depth are
limited with aliases expanded. No YAML library's own schema does all of this.
"""

import re
from pathlib import Path
from typing import Any

import yaml

from shoal.errors import JobError, MissingInput
from shoal.job.limits import MAX_DEPTH
from shoal.storage.text_io import open_text

MAX_CHARACTERS, MAX_VALUES, MAX_DIGITS = 500_000, 100_000, 400
_CHARACTERS_PER_VALUE = 100  # a long string counts as several values
_DIGITS = r"[0-9][0-9_]*"
_SCALARS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": rf"[-+]?{_DIGITS}",
    "float": rf"[-+]?({_DIGITS}(\.[0-9_]*)?|\.{_DIGITS})([eE][-+]?[0-9]+)?",
    "merge": r"<<",
}
_TAG = "tag:yaml.org,2002:"


class PastLimit(yaml.MarkedYAMLError):
    """The text is YAML, but too large or too deep."""


class _Loader(yaml.SafeLoader):
    _depth = 0
    yaml_implicit_resolvers = {  # noqa: RUF012
        None: [(_TAG + kind, re.compile(rf"(?:{pattern})\Z")) for kind, pattern in _SCALARS.items()]
    }

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        lines: dict[str, int] = {}
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise yaml.MarkedYAMLError(None, None, "a key should be a word", key.start_mark)
            if key.value in lines:
                problem = f"duplicate key {key.value}, first on line {lines[key.value]}; keep one"
                raise yaml.MarkedYAMLError(None, None, problem, key.start_mark)
            lines[key.value] = key.start_mark.line + 1
            if key.tag != _TAG + "merge":
                key.tag = _TAG + "str"
        return node

    def compose_node(self, parent: Any, index: Any) -> Any:
        mark, self._depth = self.peek_event().start_mark, self._depth + 1
        node = super().compose_node(parent, index) if self._depth <= MAX_DEPTH else None
        self._depth -= 1
        if node is not None and node.end_mark is None:
            raise yaml.MarkedYAMLError(None, None, "this block contains itself", node.start_mark)
        values, depth = _extent(node) if node else (0, MAX_DEPTH + 1)
        if depth > MAX_DEPTH or values > MAX_VALUES:
            limit = f"{MAX_DEPTH} levels" if depth > MAX_DEPTH else f"{MAX_VALUES:,} values"
            problem = f"a job has at most {limit}, with its aliases written out"
            raise PastLimit(None, None, problem, mark)
        return node


def _extent(node: Any) -> tuple[int, int]:
    """Returns a node's number of values and its depth, with aliases expanded."""
    if not hasattr(node, "extent"):
        inside = () if isinstance(node, yaml.ScalarNode) else node.value
        parts = [_extent(item[1] if isinstance(item, tuple) else item) for item in inside]
        own = 1 + len(node.value) // _CHARACTERS_PER_VALUE
        node.extent = own + sum(p[0] for p in parts), 1 + max((p[1] for p in parts), default=0)
    return node.extent


def _integer(_: Any, node: Any) -> int:
    if len(digits := node.value.replace("_", "")) > MAX_DIGITS:
        raise PastLimit(None, None, f"a number has at most {MAX_DIGITS} digits", node.start_mark)
    return int(digits)


_Loader.add_constructor(_TAG + "int", _integer)


def parse_value(text: str) -> Any:
    """Parses an override's value as a number, constant, list or mapping; else it is text."""
    constant = any(re.fullmatch(_SCALARS[kind], text) for kind in ("null", "bool", "float"))
    if not (constant or text.startswith(("[", "{", '"', "'"))):
        return text
    try:
        return yaml.load(text, _Loader)
    except PastLimit:
        raise
    except (yaml.YAMLError, ValueError):
        return text


def read_mapping(path: Path) -> dict[str, Any]:
    if not path.exists():
        raise MissingInput(f"{path}: no such job file; check the path")
    with open_text(path) as file:
        text = file.read(MAX_CHARACTERS + 1)
    if len(text) > MAX_CHARACTERS:
        raise JobError(
            f"{path}: a job file has at most {MAX_CHARACTERS:,} characters; "
            "name many data files by a folder or a glob"
        )
    try:
        tree = yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        raise JobError(_locate(path, text, error)) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise JobError(f"{path}, line {line}: remove the control character") from None
    except (ValueError, RecursionError) as error:
        raise JobError(f"{path}: not a readable job file ({error})") from None
    if not isinstance(tree, dict):
        raise JobError(f"{path}: a job file is a block of key: value pairs, such as name: my-run")
    return tree


def _locate(path: Path, text: str, error: yaml.MarkedYAMLError) -> str:
    number = error.problem_mark.line if error.problem_mark else 0
    line = [*text.split("\n"), ""][number]
    problem = f"{error.context}, {error.problem}" if error.context else error.problem
    if "\t" in line:
        problem = "YAML does not allow a tab here; use spaces"
    elif error.context_mark and error.context_mark.line != number:
        problem = f"{problem} (this began on line {error.context_mark.line + 1})"
    return f"{path}, line {number + 1}: {problem}\n    {line.strip()[:120]}".rstrip()
