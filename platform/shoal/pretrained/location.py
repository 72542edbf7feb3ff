"""What every place that holds a model's files can do, and the plainest such place, a folder."""

import glob
import hashlib
from abc import ABC, abstractmethod
from collections.abc import Collection
from pathlib import Path

from shoal.storage import paths, transfers
from shoal.storage.bucket import BucketPath
from shoal.storage.paths import AnyPath, File


class Location(ABC):
    remedy = "name a folder in Hugging Face format, or a Shoal run"  # for a file that is missing

    @abstractmethod
    def matching(self, patterns: Collection[str]) -> list[str]:
        """Returns the names of the files that match any of the glob patterns."""

    @abstractmethod
    def file(self, name: str) -> File:
        """Returns a file to read parts of. Nothing is downloaded."""

    @abstractmethod
    def fetch(self, patterns: Collection[str]) -> Path:
        """Returns a folder on this machine that has the matching files."""

    def fetch_files(self, names: Collection[str]) -> Path:
        return self.fetch([glob.escape(name) for name in names])


class Folder(Location):
    """A folder on a disk or in a bucket."""

    def __init__(self, path: AnyPath) -> None:
        self.path = path

    def matching(self, patterns: Collection[str]) -> list[str]:
        if isinstance(folder := self.path, Path):
            found = (file for pattern in patterns for file in folder.glob(pattern))
            return sorted({file.relative_to(folder).as_posix() for file in found if file.is_file()})
        objects = (file for pattern in patterns for file in (folder / pattern).matches())
        return sorted({file.url.removeprefix(f"{folder}/") for file in objects})

    def file(self, name: str) -> AnyPath:
        return self.path / name

    def fetch(self, patterns: Collection[str]) -> Path:
        return self.path if isinstance(self.path, Path) else self._mirror(self.path, patterns)

    def _mirror(self, folder: BucketPath, patterns: Collection[str]) -> Path:
        """Brings this machine's copy of the matching objects up to date."""
        cached = paths.machine_cache() / "pretrained" / slug(folder.url)
        names = self.matching(patterns)
        cached.mkdir(parents=True, exist_ok=True)
        for gone in set(Folder(cached).matching(patterns)).difference(names):
            (cached / gone).unlink(missing_ok=True)
        stale = [
            name for name in names if not transfers.is_downloaded(folder / name, cached / name)
        ]
        transfers.copy_files(f"Downloading {folder}", {n: folder / n for n in stale}, cached)
        return cached


def slug(name: str) -> str:
    """Returns a folder name that is readable, and belongs to this path, URL or hub id alone."""
    last = name.partition("@")[0].rpartition("/")[2]
    readable = "".join(c if c.isascii() and (c.isalnum() or c in ".-") else "_" for c in last)
    return f"{readable[:40]}-{hashlib.sha256(name.encode()).hexdigest()[:12]}"
