"""Copies of large files, several at a time and with progress shown."""

import os
import sys
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from uuid import uuid4

from shoal.storage import paths
from shoal.storage.bucket import BucketPath
from shoal.storage.paths import AnyPath
from shoal.storage.progress import progress
from shoal_dashboards.units import format_bytes

THREADS = 8
_RANGE_BYTES = 16 << 20
Advance = Callable[[int], None]


@contextmanager
def transferring(title: str, sizes: Mapping[str, int]) -> Iterator[Advance]:
    """Announces the files, and yields the function that counts their bytes as they arrive."""
    if sizes:
        files = next(iter(sizes)) if len(sizes) == 1 else f"{len(sizes)} files"
        print(f"{title}: {files}, {format_bytes(sum(sizes.values()))}", file=sys.stderr)
    with progress(title, sum(sizes.values())) as advance:
        yield advance


def copy_files(title: str, files: Mapping[str, AnyPath], folder: AnyPath) -> None:
    """Copies the files into the folder, under their keys."""
    sizes = {name: file.stat().st_size for name, file in files.items()}
    with transferring(title, sizes) as advance:
        for name, file in files.items():
            if isinstance(file, BucketPath) and isinstance(target := folder / name, Path):
                _download(file, target, advance)
            else:
                paths.copy_file(file, folder / name)
                advance(sizes[name])


def is_downloaded(source: BucketPath, target: Path) -> bool:
    """Returns whether `target` is a copy of the object as it is now."""
    if not target.exists():
        return False
    theirs, ours = source.stat(), target.stat()
    return theirs.st_size == ours.st_size and abs(theirs.st_mtime - ours.st_mtime) < 1e-3


def _download(source: BucketPath, target: Path, advance: Advance) -> None:
    """Another process may want the same file, so it gets its name only when it is whole."""

    def copy_range(start: int) -> int:
        with partial.open("r+b") as file:
            file.seek(start)
            return file.write(source.read_bytes(start, min(start + _RANGE_BYTES, size)))

    size, changed_at = source.stat()
    target.parent.mkdir(parents=True, exist_ok=True)
    (partial := target.with_name(f".{uuid4().hex}.partial")).touch()
    try:
        with ThreadPoolExecutor(THREADS) as pool:
            for copied in pool.map(copy_range, range(0, size, _RANGE_BYTES)):
                advance(copied)
        os.utime(partial, (changed_at, changed_at))
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
