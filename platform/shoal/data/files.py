"""Finds the files that `data.train` or `data.eval` names."""

import glob
import sysconfig
from pathlib import Path

from shoal.errors import JobError, MissingInput
from shoal.job.paths import SAMPLE, is_url
from shoal.job.schema import Paths

PYTHON_STDLIB = f"{SAMPLE}python-stdlib"
RANDOM_TOKENS = f"{SAMPLE}random-tokens"

# Third-party code, and tests, some of which are in broken encodings on purpose.
_NOT_LIBRARY = {"site-packages", "dist-packages", "test", "tests", "idle_test"}


def find_files(key: str, sources: Paths) -> list[Path]:
    """In the order given; within a folder or a glob, by name."""
    names = [sources] if isinstance(sources, str) else sources
    return [file for name in names for file in _expand(key, name)]


def _expand(key: str, name: str) -> list[Path]:
    if name == PYTHON_STDLIB:
        return _python_library()
    if name.startswith(SAMPLE):
        raise JobError(
            f"{key} = {name!r}: use {PYTHON_STDLIB}, or {RANDOM_TOKENS} with no other source"
        )
    if is_url(name):
        raise JobError(f"{key} = {name!r}: this version reads local files only; copy them here")
    path = Path(name)
    matches = [path] if path.exists() else _glob(path)
    if files := [file for match in matches for file in _files_under(match)]:
        return files
    raise MissingInput(f"{key} = {name!r}: no such file, or none that matches; check the path")


def _glob(pattern: Path) -> list[Path]:
    # Only the part that does not exist is a pattern: a real folder may be called `a[1]`.
    root = next(parent for parent in pattern.parents if parent.exists())
    found = glob.glob(str(pattern.relative_to(root)), root_dir=root, recursive=True)  # noqa: PTH207
    matches = {root / match for match in found}
    return sorted(match for match in matches if matches.isdisjoint(match.parents))


def _files_under(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    visible = sorted(child for child in path.iterdir() if not child.name.startswith("."))
    return [file for child in visible for file in _files_under(child)]


def _python_library() -> list[Path]:
    root = Path(sysconfig.get_path("stdlib"))
    files = []
    for top in sorted(entry for entry in root.iterdir() if entry.name not in _NOT_LIBRARY):
        for file in sorted(top.rglob("*.py")) if top.is_dir() else [top]:
            if file.suffix == ".py" and _NOT_LIBRARY.isdisjoint(file.relative_to(root).parts):
                files.append(file)
    return files
