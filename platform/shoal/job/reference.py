"""The job file's JSON Schema and its page in the manual, both from the keys' docstrings."""

import ast
import inspect
import itertools
import json
from collections.abc import Iterator
from typing import Any, get_args

from shoal.job.cluster import Slices
from shoal.job.data import MixtureComponent
from shoal.job.schema import Job, StageConfig
from shoal.job.section import Section

_PAGE = """\
# Job file reference

`shoal schema --markdown` generates this page. [Job file](job-file.md) has the rules for writing
one, and [Concepts](concepts.md) defines the terms."""
_EXTENDS = "This job takes its keys from the named job file, and overrides them with its own."
_BLOCKS = ("data", "optimizer", "cluster", "mesh", "memory", "checkpoint", "tracking", "start_from")
_INNER_BLOCKS: dict[str, type[Section]] = {
    "`cluster.slices`": Slices,
    "Each source of a mixture": MixtureComponent,
}
# What validators accept in addition to a key's annotated type.
_SHORTHANDS: dict[str, dict[str, Any]] = {
    "slices": {"type": "integer", "minimum": 1},
    "trace_steps": {"type": ["integer", "array"]},
    "skip_batches": {"type": ["array", "null"]},
    "trainable_parameters_mask": {"type": "string"},
    "expert_axes": {"type": "string"},
    "schedule": {"enum": ["warmup-stable-decay", "warmup_stable_decay"]},
}
# Editors that read YAML 1.1 take 1e-3 for a string.
_NUMBER_AS_TEXT = {"type": "string", "pattern": r"^[-+]?[\d_.]+([eE][-+]?\d+)?$"}


def json_schema() -> dict[str, Any]:
    """Nothing is required, since a file may inherit any key. `model` is the trainer's to check."""
    schema = Job.model_json_schema()
    blocks = {"Job": schema} | schema["$defs"]
    for section in _sections(Job):
        block, about = blocks[section.__name__], _descriptions(section)
        block.pop("required", None)
        for key, own in block["properties"].items():
            kinds = {option.get("type") for option in own.get("anyOf", [own])}
            others = [_SHORTHANDS[key]] if key in _SHORTHANDS else []
            others += [_NUMBER_AS_TEXT] if kinds & {"number", "integer"} else []
            own = {"anyOf": [own, *others]} if others else own
            block["properties"][key] = own | {"description": about[key]}
    schema["properties"]["extends"] = {"type": "string", "description": _EXTENDS}
    return {"$schema": "https://json-schema.org/draft/2020-12/schema"} | schema


def reference_page() -> str:
    def section_of(key: str) -> type[Section]:
        return next(_sections_in(Job.model_fields[key].annotation))

    own = [key for key in StageConfig.model_fields if key not in Job.model_fields]
    tables = {
        "Top level": _table(Job, [key for key in Job.model_fields if key not in _BLOCKS]),
        "Each of `stages`": _table(StageConfig, ["name", *own]),
    } | {f"`{key}`": _table(section_of(key), [*section_of(key).model_fields]) for key in _BLOCKS}
    for title, inner in _INNER_BLOCKS.items():
        tables[title] = _table(inner, [*inner.model_fields])
    return "\n\n".join([_PAGE, *(f"## {title}\n\n{table}" for title, table in tables.items())])


def _table(section: type[Section], keys: list[str]) -> str:
    about, lines = _descriptions(section), ["| Key | Default | Meaning |", "|---|---|---|"]
    for key in keys:
        field = section.model_fields[key]
        is_plain = isinstance(field.default, str | int | float)
        default = field.default if is_plain and "The default is" not in about[key] else ""
        shown = f"`{json.dumps(default).strip(chr(34))}`" if default != "" else ""
        lines.append(f"| `{key}` | {shown} | {about[key]} |")
    return "\n".join(lines)


def _descriptions(section: type[Section]) -> dict[str, str]:
    """Returns each key's docstring. Pydantic would read them on import, slowing every command."""
    found = {}
    for kind in (kind for kind in reversed(section.__mro__) if issubclass(kind, Section)):
        body = ast.parse(inspect.getsource(kind)).body[0].body  # type: ignore[attr-defined]
        for pair in itertools.pairwise(body):
            match pair:
                case ast.AnnAssign(ast.Name(key)), ast.Expr(ast.Constant(str(text))):
                    found[key] = " ".join(text.split())
    return _descriptions(Job) | found if section is StageConfig else found


def _sections(root: type[Section]) -> set[type[Section]]:
    inner = (s for field in root.model_fields.values() for s in _sections_in(field.annotation))
    return {root}.union(*map(_sections, inner))


def _sections_in(annotation: Any) -> Iterator[type[Section]]:
    if inspect.isclass(annotation) and issubclass(annotation, Section):
        yield annotation
    for argument in get_args(annotation):
        yield from _sections_in(argument)
