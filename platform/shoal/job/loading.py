"""Loads a job file, with its `extends` chain and overrides, as a `Job`."""

import os
import sys
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from shoal.errors import JobError
from shoal.job.limits import check_extent
from shoal.job.overrides import merged, with_value
from shoal.job.path_keys import anchored, holds_path
from shoal.job.schema import LENGTH_KEYS, Job
from shoal.job.yaml_loader import PastLimit, parse_value, read_mapping

Overrides = Mapping[str, Any] | Iterable[str]
JobOrPath = Job | str | os.PathLike[str]
MAX_EXTENDS = 16


def as_job(job: JobOrPath) -> Job:
    return job if isinstance(job, Job) else load_job(job)


def load_job(path: str | os.PathLike[str], overrides: Overrides | None = None) -> Job:
    """Reads a job file. `overrides` maps dotted keys to values, or lists `key=value` texts."""
    tree = {"name": Path(path).stem} | _read(Path(path).absolute(), ())
    keys = []
    for key, value in override_pairs(overrides):
        check_extent(value, key)
        tree = with_value(tree, key, anchored(value, Path.cwd(), key))
        for other in _other_lengths(key) if value is not None else ():
            tree = with_value(tree, other, None)
        keys.append(key)
    job = Job(**tree)
    for name in job.user_code:
        _add_to_path(Path(path).absolute().parent, name)
    for key in keys:
        if all(_sets(stage, key) for stage in tree["stages"]) and key != "name":
            advice = f"every stage sets its own; use stages.0.{key}"
            warnings.warn(f"the override of {key} has no effect: {advice}", stacklevel=2)
    return job


def _add_to_path(folder: Path, name: str) -> None:
    """Makes the module of a trainer or an optimizer importable if it is beside the job file."""
    top = name.partition(":")[0].partition(".")[0]
    is_there = top.isidentifier() and any((folder / n).exists() for n in (top, f"{top}.py"))
    if is_there and str(folder) not in sys.path:
        sys.path.append(str(folder))


def _other_lengths(dotted_key: str) -> list[str]:
    """An override of a stage's `steps` replaces its `epochs` or `tokens`, and so on."""
    match dotted_key.split("."):
        case ["stages", stage, key] if key in LENGTH_KEYS:
            return [f"stages.{stage}.{other}" for other in LENGTH_KEYS if other != key]
    return []


def _sets(tree: Any, dotted_key: str) -> bool:
    for part in dotted_key.split("."):
        if not (isinstance(tree, dict) and part in tree):
            return False
        tree = tree[part]
    return not isinstance(tree, dict)


def _read(path: Path, extended_by: tuple[Path, ...]) -> dict[str, Any]:
    if path.resolve() in extended_by:
        cycle = " -> ".join(file.name for file in (*extended_by, path))
        raise JobError(f"extends goes in a circle ({cycle}); remove one")
    if len(extended_by) > MAX_EXTENDS:
        raise JobError(f"{path}: extends goes at most {MAX_EXTENDS} files deep; merge some")
    tree = anchored(read_mapping(path), path.parent)
    match tree.pop("extends", None):
        case None:
            return tree
        case str(base):
            return merged(_read(path.parent / base, (*extended_by, path.resolve())), tree)
        case other:
            raise JobError(f"{path}: extends = {other!r}: should be the path of one job file")


def override_pairs(overrides: Overrides | None) -> Iterable[tuple[str, Any]]:
    if isinstance(overrides, Mapping):
        return overrides.items()
    return map(parse_override, overrides or ())


def parse_override(override: str) -> tuple[str, Any]:
    key, equals, text = override.partition("=")
    if not (key and equals):
        raise JobError(f"{override!r} is not an override; write key=value, as in mesh.expert=2")
    try:
        value = parse_value(text)
    except PastLimit as error:
        raise JobError(f"{key} = {text[:40]}...: {error.problem}") from None
    # A folder called 007 or a run called 1e3 is not a number.
    is_text = key.split(".")[-1] == "name" or (holds_path(key) and not key.endswith(".eval"))
    return key, text if is_text and isinstance(value, int | float) else value
