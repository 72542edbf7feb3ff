"""File operations that work on both local paths and bucket paths."""

import os
import shutil
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Protocol, TypeAlias

from shoal.storage.bucket import SCHEMES, BucketPath, Stat

AnyPath: TypeAlias = Path | BucketPath
AnyPathLike: TypeAlias = str | os.PathLike[str] | BucketPath
_THREADS = 8


class RemoteFile(Protocol):
    """An object in a bucket, or a file on the Hugging Face hub."""

    @property
    def name(self) -> str: ...

    def stat(self) -> Stat: ...

    def read_bytes(self, start: int, end: int) -> bytes: ...


File: TypeAlias = Path | RemoteFile


def as_path(name: AnyPathLike) -> AnyPath:
    if isinstance(name, BucketPath):
        return name
    if (text := os.fspath(name)).startswith(SCHEMES):
        return BucketPath(text[:5] + "/".join(filter(None, text[5:].split("/"))))
    return Path(text).expanduser().absolute()


def machine_cache() -> Path:
    """Returns this machine's cache folder, `SHOAL_CACHE`. It is safe to delete."""
    usual = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "shoal")
    return Path(os.environ.get("SHOAL_CACHE") or usual).absolute()


def read_range(file: File, start: int, stop: int) -> bytes:
    """Returns the bytes from `start` to `stop`, or to the file's end. It reads no others."""
    if start >= stop:
        return b""
    if not isinstance(file, Path):
        return file.read_bytes(start, stop)
    with file.open("rb", buffering=0) as opened:
        return os.pread(opened.fileno(), stop - start, start)


def write_file(path: AnyPath, content: bytes) -> None:
    """Returns once the content is in the storage for good."""
    if isinstance(path, BucketPath):
        path.write_bytes(content)
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def entries(folder: AnyPath) -> list[AnyPath]:
    """Returns a folder's children sorted by name, or none if there is no such folder."""
    try:
        return sorted(folder.iterdir(), key=lambda path: path.name)
    except (FileNotFoundError, NotADirectoryError):
        return []


def files_under(folder: AnyPath) -> dict[str, AnyPath]:
    """Returns the files at any depth, keyed by their paths relative to the folder."""
    if isinstance(folder, BucketPath):
        return {file.url[len(folder.url) + 1 :]: file for file in folder.files()}
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    return {file.relative_to(folder).as_posix(): file for file in files}


def copy_file(source: AnyPath, target: AnyPath, link: bool = False) -> None:
    """Copies a file. With `link`, makes a hard link instead where the storage allows it."""
    target.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(source, BucketPath):
        source.copy_to(target)
    elif isinstance(target, BucketPath):
        target.upload(source)
    elif not (link and hard_link(source, target)):
        shutil.copyfile(source, target)


def hard_link(source: AnyPath, target: AnyPath) -> bool:
    """Returns whether the storage allowed it."""
    if not (isinstance(source, Path) and isinstance(target, Path)):
        return False
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(source.resolve(), target)
    except OSError:
        return False
    return True


def copy_tree(
    source: AnyPath, target: AnyPath, exclude: Collection[str] = (), link: bool = False
) -> None:
    """Copies all files under `source`, except those whose relative paths are in `exclude`."""
    files = {name: file for name, file in files_under(source).items() if name not in exclude}
    with ThreadPoolExecutor(_THREADS) as pool:
        list(pool.map(lambda name: copy_file(files[name], target / name, link), files))


def move_tree(source: AnyPath, target: AnyPath) -> None:
    if isinstance(source, Path) and isinstance(target, Path):
        shutil.move(source, target)
    else:
        copy_tree(source, target)
        remove_tree(source)


def remove_tree(folder: AnyPath) -> None:
    if isinstance(folder, Path):
        shutil.rmtree(folder, ignore_errors=True)
        return
    with ThreadPoolExecutor(_THREADS) as pool:
        list(pool.map(lambda file: file.unlink(missing_ok=True), folder.files()))
    folder.remove_empty_folders()


def kvstore(folder: AnyPath) -> dict[str, Any]:
    """Returns TensorStore's key-value store spec for the folder."""
    if isinstance(folder, BucketPath):
        return folder.kvstore()
    return {"driver": "file", "path": f"{os.path.realpath(folder)}/"}
