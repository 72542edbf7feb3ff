"""The layout of a run directory. docs/run-directory.md describes the format."""

import hashlib
import itertools
import os
import re
from collections.abc import Iterator
from pathlib import Path

import psutil

from shoal.errors import JobError
from shoal.rundir import lease
from shoal.storage import json_files, paths
from shoal.storage.bucket import BucketPath
from shoal.storage.paths import AnyPath, AnyPathLike

FORMAT = 3
_FOLDERS = (
    *("checkpoints", "journal", "lease", "requests", "companions", "pins"),
    *("frozen", "cache", "logs"),
)
_READY = "ready.json"
_MOUNTED_BUCKET = re.compile(r"gcsfuse|s3fs|mountpoint-s3|rclone|goofys")


class RunDirectory:
    """The paths of one run.

    Logs and prepared data must be on a disk, so for a bucket each machine keeps a local copy of
    them under `on_disk`.
    """

    def __init__(self, root: AnyPathLike) -> None:
        self.root = paths.as_path(root)
        self.checkpoints, self.journal = self.root / "checkpoints", self.root / "journal"
        self.lease, self.requests = self.root / "lease", self.root / "requests"
        self.companions, self.pins = self.root / "companions", self.root / "pins"
        self.initial_weights = self.root / "cache/weights"
        self.executables = self.root / "cache/executables"
        self.token_cache = self.root / "token-cache"  # `move_aside` leaves it, for the next run
        self.preparation = self.root / "cache/preparation.json"
        self.in_bucket = isinstance(self.root, BucketPath)
        self.on_disk = self.root if isinstance(self.root, Path) else _local_copy_of(self.root)
        self.logs, self.data = self.on_disk / "logs", self.on_disk / "cache/data"
        self.traces = self.logs / "traces"
        self._stamp = self.root / "shoal-run.json"

    def exists(self) -> bool:
        if isinstance(self._stamp, BucketPath):
            return self._stamp.exists()
        return os.path.exists(self._stamp)  # noqa: PTH110 (never raises)

    def check_format(self) -> None:
        stamp = json_files.read(self._stamp) if self.exists() else None
        if stamp and stamp["format"] > FORMAT:
            raise JobError(
                f"{self.root} has format {stamp['format']}, and this Shoal reads up to {FORMAT}; "
                "upgrade Shoal"
            )

    def check_usable(self) -> None:
        about = f"run_dir = {str(self.root)!r}"
        if problem := why_unusable(self.root):
            raise JobError(f"{about}: {problem}")
        foreign = [name for name in _FOLDERS[:-1] if paths.entries(self.root / name)]
        if foreign and not self.exists():
            raise JobError(
                f"{about}: it is not a Shoal run, and its {foreign[0]}/ would be overwritten; "
                "choose a new folder"
            )

    def notices(self) -> Iterator[str]:
        if isinstance(self.root, Path):
            real, mounts = self.root.resolve(), psutil.disk_partitions(all=True)
            above = [mount for mount in mounts if real.is_relative_to(mount.mountpoint)]
            mount = max(reversed(above), key=lambda mount: len(mount.mountpoint), default=None)
            if mount and _MOUNTED_BUCKET.search(f"{mount.fstype} {mount.device}"):
                yield (
                    f"run_dir = {str(self.root)!r} is in a mounted bucket, whose caches can let a "
                    "second launch take over a live run; give its gs:// or s3:// address instead"
                )

    def create(self) -> None:
        if json_files.read(self._stamp) is None:
            json_files.write(self._stamp, {"format": FORMAT})
        self.requests.mkdir(exist_ok=True)  # a disk that has filled up has no room for a folder

    def upgrade(self) -> None:
        """Call before training an older run on, since an older Shoal would misread it after."""
        if json_files.read(self._stamp) != {"format": FORMAT}:
            json_files.write(self._stamp, {"format": FORMAT})

    def move_aside(self) -> AnyPath:
        """Moves the run to a new sibling folder. Call it while holding the newest lease.

        The leases stay, and their numbers go on, to keep other launches out. So do others' files.
        """
        names = (self.root.parent / f"{self.root.name}.old-{n}" for n in itertools.count(1))
        aside = RunDirectory(next(path for path in names if not path.exists()))
        paths.copy_file(self._stamp, aside._stamp)
        lease.copy_previous(self.lease, aside.lease)
        for name in _FOLDERS:
            if name not in ("lease", "requests") and (self.root / name).exists():
                paths.move_tree(self.root / name, aside.root / name)
        self.upgrade()
        return aside.root

    def publish(self, path: Path) -> None:
        """Copies a file or folder of `on_disk` to the bucket, if there is one."""
        if self.in_bucket:
            copy = paths.copy_tree if path.is_dir() else paths.copy_file
            copy(path, self.root / path.relative_to(self.on_disk).as_posix())

    def download(self, name: str) -> Path:
        """Returns one of the run's folders on this machine's disk, downloading it if need be."""
        if self.in_bucket:
            paths.copy_tree(self.root / name, self.on_disk / name, exclude=[_READY])
        return self.on_disk / name

    def has_data(self, fingerprint: str) -> bool:
        return bool(json_files.read(self.root / f"cache/data/{fingerprint}/{_READY}"))

    def commit_data(self, fingerprint: str) -> None:
        """Uploads a source that has been prepared in `data`, and marks it as complete."""
        (self.data / fingerprint / _READY).unlink(missing_ok=True)
        self.publish(self.data / fingerprint)
        for root in {self.root, self.on_disk}:
            json_files.write(root / f"cache/data/{fingerprint}/{_READY}", True)

    def download_data(self, fingerprint: str) -> None:
        """Downloads a prepared source into `data`, once for all the hosts of this machine."""
        from filelock import FileLock

        ready = self.data / fingerprint / _READY
        if self.in_bucket:
            self.data.mkdir(parents=True, exist_ok=True)
            with FileLock(self.data / f"{fingerprint}.lock"):
                if not json_files.read(ready):
                    self.download(f"cache/data/{fingerprint}")
                    json_files.write(ready, True)


def _local_copy_of(root: BucketPath) -> Path:
    digest = hashlib.sha256(root.url.encode()).hexdigest()[:12]
    return paths.machine_cache() / "runs" / f"{root.name[:40]}-{digest}"


def why_unusable(root: AnyPath) -> str | None:
    if isinstance(root, BucketPath):
        return _why_no_bucket(root)
    try:
        nearest = next(path for path in (root, *root.parents) if path.exists())
    except OSError as error:
        return f"{error.strerror}; choose another"
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        return f"{nearest} is not a folder that can be written; choose another"
    return None


def _why_no_bucket(root: BucketPath) -> str | None:
    if not root.key:
        return f"name a folder in the bucket, as in {root}/my-run"
    probe = root / "shoal-probe"
    try:
        probe.write_bytes(b"")
        probe.unlink(missing_ok=True)
    except OSError as error:
        return f"{error.strerror}; check the bucket, the credentials and the store's address"
    return None
