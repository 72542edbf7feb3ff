"""Finds the files that `data.train` or `data.eval` names."""

import glob
import posixpath
from collections.abc import Sequence
from pathlib import Path

from shoal.data.ingest import samples
from shoal.errors import JobError, MissingInput
from shoal.job.data import Paths
from shoal.job.path_keys import SAMPLE, is_url
from shoal.storage.bucket import SCHEMES, BucketPath
from shoal.storage.paths import AnyPath, as_path
from shoal.storage.text_io import COMPRESSED

PYTHON_STDLIB = f"{SAMPLE}python-stdlib"
RANDOM_TOKENS = f"{SAMPLE}random-tokens"

_SAMPLES = {PYTHON_STDLIB: samples.python_library, f"{SAMPLE}python-chats": samples.python_chats}
_KINDS = {".jsonl": "json", ".ndjson": "json", ".json": "json", ".parquet": "parquet"}
_KINDS |= {".npy": "npy", ".bin": "bin"}
_NOT_TEXT = {".arrow", ".npz", ".zip", ".tar", ".tgz", ".pt", ".pkl", ".h5", ".tfrecord"}


def kind_of(file: AnyPath) -> str:
    """Returns the format that the file's name implies: text, json, parquet, npy or bin."""
    stem, suffix = posixpath.splitext(file.name.lower())
    if is_compressed := suffix in COMPRESSED:
        suffix = posixpath.splitext(stem)[1]
    kind = _KINDS.get(suffix, "text")
    if suffix in _NOT_TEXT or (is_compressed and kind not in ("text", "json")):
        raise JobError(
            f"{file}: unpack or convert it. Shoal reads text and JSON Lines, which may be "
            "compressed, and Parquet, .npy and .bin"
        )
    return kind


def holds_ids(file: AnyPath) -> bool:
    return kind_of(file) in ("npy", "bin")


def find_files(key: str, sources: Paths) -> list[AnyPath]:
    """Returns the files in the order given, with each folder or glob sorted by name."""
    names = [sources] if isinstance(sources, str) else sources
    return [file for name in names for file in _expand(key, name)]


def _expand(key: str, name: str) -> Sequence[AnyPath]:
    if name in _SAMPLES:
        return _SAMPLES[name]()
    if name.startswith(SAMPLE):
        raise JobError(
            f"{key} = {name!r}: use {', '.join(_SAMPLES)}, or {RANDOM_TOKENS} with no other source"
        )
    if is_url(name) and not name.startswith(SCHEMES):
        raise JobError(f"{key} = {name!r}: give a path, s3:// or gs://, or download it first")
    path = as_path(name)
    try:
        files = _on_disk(path) if isinstance(path, Path) else _in_bucket(path)
    except OSError as error:
        raise MissingInput(f"{key} = {name!r}: {error.strerror}; check the access to it") from None
    if files:
        return files
    raise MissingInput(f"{key} = {name!r}: no such file, or none that matches; check the path")


def _on_disk(path: Path) -> Sequence[AnyPath]:
    matches = [path] if path.exists() else _glob(path)
    return [file for match in matches for file in _files_under(match)]


def _in_bucket(path: BucketPath) -> Sequence[AnyPath]:
    """Returns the matching objects in the order that a copy on a disk would have."""
    found = {f for match in ([path] if path.exists() else path.matches()) for f in match.files()}
    visible = (file for file in found if file.url.count("/.") == path.url.count("/."))
    return sorted(visible, key=lambda file: file.url.split("/"))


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
