"""Objects under `s3://` and `gs://`, with those methods of `Path` that Shoal uses."""

import errno
import io
import os
import posixpath
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, BinaryIO, Literal, NamedTuple

from shoal.errors import first_line
from shoal.storage.redaction import without_credentials

SCHEMES = ("s3://", "gs://")
OUTAGE_S = 600.0
_READ_BYTES = 8 << 20
_REFUSALS = {
    FileNotFoundError: errno.ENOENT,
    FileExistsError: errno.EEXIST,
    PermissionError: errno.EACCES,
}
_S3_OPTIONS = {"config_kwargs": {"retries": {"total_max_attempts": 1}, "connect_timeout": 3}}
_answering: set[str] = set()  # the buckets that this process has heard from


class Stat(NamedTuple):
    st_size: int
    st_mtime: float


@dataclass(frozen=True, order=True)
class BucketPath:
    """A folder exists while it holds an object. Credentials come from the environment alone."""

    url: str

    def __str__(self) -> str:
        return self.url

    def __truediv__(self, name: str) -> "BucketPath":
        return BucketPath(f"{self.url}/{name}")

    @property
    def scheme(self) -> str:
        return self.url.partition("://")[0]

    @property
    def bucket(self) -> str:
        return self.url.split("/")[2]

    @property
    def key(self) -> str:
        return "/".join(self.url.split("/")[3:])

    @property
    def name(self) -> str:
        return posixpath.basename(self.url)

    @property
    def stem(self) -> str:
        return posixpath.splitext(self.name)[0]

    @property
    def parent(self) -> "BucketPath":
        return BucketPath(self.url.rpartition("/")[0]) if self.key else self

    def exists(self) -> bool:
        return self._info() is not None

    def is_dir(self) -> bool:
        return (self._info() or {}).get("type") == "directory"

    def stat(self) -> Stat:
        info = self._ask("info")
        changed = info.get("LastModified") or info.get("mtime")
        return Stat(info["size"], changed.timestamp() if changed else 0.0)

    def iterdir(self) -> Iterator["BucketPath"]:
        return (path for path in self._paths(self._ask("ls", detail=False)) if path != self)

    def files(self) -> list["BucketPath"]:
        """At any depth, without the empty objects that some tools write for folders."""
        return self._paths([name for name in self._ask("find") if not name.endswith("/")])

    def matches(self) -> list["BucketPath"]:
        """Of this path as a glob."""
        return self._paths(self._ask("glob"))

    def mkdir(self, parents: bool = False, exist_ok: bool = False) -> None:
        """A folder needs no making."""

    def read_bytes(self, start: int | None = None, end: int | None = None) -> bytes:
        return self._ask("cat_file", start=start, end=end)

    def write_bytes(self, content: bytes, exclusive: bool = False) -> None:
        self._ask("pipe_file", content, mode="create" if exclusive else "overwrite")

    def open(self, mode: Literal["rb"]) -> BinaryIO:
        return io.BufferedReader(_Ranges(self), _READ_BYTES)

    def unlink(self, missing_ok: bool = False) -> None:
        with suppress(*[FileNotFoundError] * missing_ok):
            self._ask("rm_file")

    def copy_to(self, target: "os.PathLike[str] | BucketPath") -> None:
        """To a local file, or within the same kind of store."""
        self._ask("cp_file" if isinstance(target, BucketPath) else "get_file", str(target))

    def upload(self, source: os.PathLike[str]) -> None:
        self._patiently(lambda store: store.put_file(os.fspath(source), self.url))

    def kvstore(self) -> dict[str, Any]:
        """This folder, as TensorStore names it."""
        place: dict[str, Any] = {"bucket": self.bucket, "path": f"{self.key}/"}
        if self.scheme == "gs":
            return {"driver": "gcs", **place}
        if "AWS_ACCESS_KEY_ID" in os.environ:  # or it logs an error for each other place it tries
            place["aws_credentials"] = {"type": "environment"}
        client = self._patiently(lambda store: store.s3.meta)
        if client.endpoint_url.endswith("amazonaws.com"):
            return {"driver": "s3", **place}
        region = client.region_name.replace("aws-global", "us-east-1")
        return {"driver": "s3", "endpoint": client.endpoint_url, "aws_region": region, **place}

    def _info(self) -> dict[str, Any] | None:
        with suppress(FileNotFoundError):
            return self._ask("info")
        return None

    def _paths(self, names: list[str]) -> list["BucketPath"]:
        return sorted(BucketPath(f"{self.scheme}://{name.rstrip('/')}") for name in names)

    def _ask(self, method: str, *arguments: Any, **options: Any) -> Any:
        found = self._patiently(lambda s: getattr(s, method)(self.url, *arguments, **options))
        _answering.add(self.bucket)
        return found

    def _patiently(self, call: Any) -> Any:
        """A bucket that has answered before is waited for; one that never has is a mistake."""
        deadline = time.monotonic() + OUTAGE_S * (self.bucket in _answering)
        while True:
            try:
                return call(self._store())
            except Exception as error:  # each store's client has its own kinds
                if (code := _refusal(error)) == errno.ENOENT:
                    _answering.add(self.bucket)
                if code or time.monotonic() >= deadline:
                    raise OSError(code or errno.EHOSTUNREACH, _reason(error), self.url) from None
                time.sleep(1)

    def _store(self) -> Any:
        import fsspec

        options = _S3_OPTIONS if self.scheme == "s3" else {}
        store = fsspec.filesystem(self.scheme, use_listings_cache=False, **options)
        store.retries = 2
        return store


class _Ranges(io.RawIOBase):
    """Reads an object a range at a time, so that an outage half-way costs only that range."""

    def __init__(self, path: BucketPath) -> None:
        self._path, self._size, self._at = path, path.stat().st_size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self._size)[whence]
        return self._at

    def readinto(self, buffer: Any) -> int:
        end = min(self._size, self._at + len(buffer))
        found = self._path.read_bytes(self._at, end) if self._at < end else b""
        buffer[: len(found)] = found
        self._at += len(found)
        return len(found)


def _refusal(error: Exception) -> int | None:
    """The store's own no, which waiting would not change."""
    if "PreconditionFailed" in str(error.__cause__):
        return errno.EEXIST
    code = next((code for kind, code in _REFUSALS.items() if isinstance(error, kind)), None)
    return code or (errno.EINVAL if getattr(error, "errno", None) == errno.EINVAL else None)


def _reason(error: Exception) -> str:
    return without_credentials(first_line(error)) or type(error).__name__
