"""Objects under `s3://` and `gs://`, with those methods of `Path` that Shoal uses."""

import errno
import os
import posixpath
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, BinaryIO, Literal, NamedTuple

from shoal.errors import StorageError, first_line
from shoal.storage.redaction import without_credentials
from shoal.storage.retries import with_retries

SCHEMES = ("s3://", "gs://")
OUTAGE_S = 600.0  # how long a failing bucket is retried
_DISK_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)
_REFUSALS = {
    FileNotFoundError: errno.ENOENT,
    FileExistsError: errno.EEXIST,
    PermissionError: errno.EACCES,
}
_S3_CONFIG = {
    "retries": {"total_max_attempts": 1},
    "connect_timeout": 3,
    "max_pool_connections": 32,
}
# By default TensorStore retries for a quarter of an hour, and tells nobody. These take about 45 s.
TENSORSTORE_RETRIES: dict[str, Any] = {
    f"{store}_request_retries": {"max_retries": 7, "initial_delay": "1s", "max_delay": "8s"}
    for store in ("s3", "gcs")
}
_BAD_CREDENTIALS = (
    *("ExpiredToken", "InvalidToken", "InvalidTokenId", "TokenRefreshRequired"),
    *("InvalidAccessKeyId", "SignatureDoesNotMatch"),
)
_reached: set[str] = set()  # the buckets that have replied to this process
_outage_callbacks: list[Callable[[str], None]] = []


@contextmanager
def on_outage(callback: Callable[[str], None]) -> Iterator[None]:
    """Calls `callback(reason)` at each retry of a failing request, on that request's thread."""
    _outage_callbacks.append(callback)
    try:
        yield
    finally:
        _outage_callbacks.remove(callback)


def stop_retrying() -> None:
    """Lets requests fail at once, until a bucket has replied again."""
    _reached.clear()


class CredentialsRefused(StorageError, PermissionError):
    """The store does not accept the credentials at all, as when they have expired."""


class Stat(NamedTuple):
    st_size: int
    st_mtime: float


@dataclass(frozen=True, order=True)
class BucketPath:
    """An object or a folder in a bucket. A folder exists while it holds an object.

    Credentials come from the environment alone.
    """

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
        info = self._request("info")
        changed = info.get("LastModified") or info.get("mtime")
        return Stat(info["size"], changed.timestamp() if changed else 0.0)

    def iterdir(self) -> Iterator["BucketPath"]:
        return (path for path in self._paths(self._request("ls", detail=False)) if path != self)

    def files(self) -> list["BucketPath"]:
        """Returns the objects at any depth, without the folder markers that some tools write."""
        return self._paths([name for name in self._request("find") if not name.endswith("/")])

    def matches(self) -> list["BucketPath"]:
        """Returns the objects that match this path as a glob pattern, or are in such a folder."""
        found = self._request("glob", detail=True)
        objects = [n for n, info in found.items() if info["type"] == "file" and n[-1] != "/"]
        folders = self._paths([*found.keys() - {*objects}])
        return [*self._paths(objects), *(file for folder in folders for file in folder.files())]

    def mkdir(self, parents: bool = False, exist_ok: bool = False) -> None:
        """Does nothing, since folders in a bucket are implicit."""

    def read_bytes(self, start: int | None = None, end: int | None = None) -> bytes:
        return self._request("cat_file", start=start, end=end)

    def write_bytes(self, content: bytes, exclusive: bool = False) -> None:
        """With `exclusive`, raises `FileExistsError` unless this call created the object."""
        if not exclusive:
            self._request("pipe_file", content, mode="overwrite")
            return
        existed = self.exists()
        try:
            self._request("pipe_file", content, mode="create")
        except FileExistsError:
            # If the reply to a successful request is lost, its retry finds our own object.
            if existed or self.read_bytes() != content:
                raise

    def open(self, mode: Literal["rb"]) -> BinaryIO:
        from shoal.storage.range_reader import open_ranges  # imports fsspec

        size = self.stat().st_size
        return open_ranges(self._filesystem(), self.url, size, self.read_bytes)

    def unlink(self, missing_ok: bool = False) -> None:
        with suppress(*[FileNotFoundError] * missing_ok):
            self._request("rm_file")

    def copy_to(self, target: "os.PathLike[str] | BucketPath") -> None:
        """Copies this object to a local file, or to another object in the same kind of store."""
        self._request("cp_file" if isinstance(target, BucketPath) else "get_file", str(target))

    def upload(self, source: os.PathLike[str]) -> None:
        self._with_retries(lambda fs: fs.put_file(os.fspath(source), self.url))

    def kvstore(self) -> dict[str, Any]:
        """Returns TensorStore's key-value store spec for this folder."""
        spec: dict[str, Any] = {"bucket": self.bucket, "path": f"{self.key}/"}
        if self.scheme == "gs":
            return {"driver": "gcs", **spec}
        if "AWS_ACCESS_KEY_ID" in os.environ:  # or it logs an error for each other provider
            spec["aws_credentials"] = {"type": "environment"}
        client = self._with_retries(lambda fs: fs.s3.meta)
        if client.endpoint_url.endswith("amazonaws.com"):
            return {"driver": "s3", **spec}
        region = client.region_name.replace("aws-global", "us-east-1")
        return {"driver": "s3", "endpoint": client.endpoint_url, "aws_region": region, **spec}

    def _info(self) -> dict[str, Any] | None:
        with suppress(FileNotFoundError):
            return self._request("info")
        return None

    def _paths(self, names: list[str]) -> list["BucketPath"]:
        return sorted(BucketPath(f"{self.scheme}://{name.rstrip('/')}") for name in names)

    def _request(self, method: str, *arguments: Any, **options: Any) -> Any:
        result = self._with_retries(lambda fs: getattr(fs, method)(self.url, *arguments, **options))
        _reached.add(self.bucket)
        return result

    def _with_retries(self, call: Callable[[Any], Any]) -> Any:
        """Calls `call` with the fsspec filesystem, and raises the store's errors as `OSError`.

        Only a bucket that has replied before is retried: otherwise the cause is likely a setting.
        """

        def may_retry(error: BaseException) -> bool:
            return self.bucket in _reached and _is_transient(error)

        try:
            return with_retries(lambda: self._attempt(call), may_retry, OUTAGE_S, _announce)
        except Exception as error:  # each store's client has its own exception types
            if _is_local(error):
                raise
            if (code := _permanent_errno(error)) == errno.ENOENT:
                _reached.add(self.bucket)
            if code:
                raise OSError(code, _reason(error), self.url) from None
            if _s3_code(error) in _BAD_CREDENTIALS:
                raise CredentialsRefused(errno.EACCES, _reason(error), self.url) from None
            raise StorageError(errno.EHOSTUNREACH, _reason(error), self.url) from None

    def _attempt(self, call: Callable[[Any], Any]) -> Any:
        """After a refusal it tries a new client, since a client reads its credentials only once."""
        filesystem = self._filesystem()
        try:
            return call(filesystem)
        except Exception as error:
            if not _may_be_credentials(error):
                raise
        filesystem.clear_instance_cache()
        filesystem = self._filesystem()
        try:
            return call(filesystem)
        except Exception as error:
            if _s3_code(error) in ("400", "403"):  # the reply to a HEAD does not say why
                with suppress(FileNotFoundError):
                    filesystem.cat_file(self.url, start=0, end=1)
            raise

    def _filesystem(self) -> Any:
        import fsspec

        options = {"config_kwargs": _S3_CONFIG} if self.scheme == "s3" else {}
        filesystem = fsspec.filesystem(self.scheme, use_listings_cache=False, **options)
        filesystem.retries = 2
        return filesystem


def _announce(error: BaseException) -> None:
    for callback in list(_outage_callbacks):
        callback(_reason(error))


def _reason(error: BaseException) -> str:
    return without_credentials(first_line(error)) or type(error).__name__


def _s3_code(error: BaseException) -> str | None:
    """s3fs raises Python's own exceptions, with the store's reply in their cause."""
    reply = getattr(error.__cause__, "response", None)
    return reply.get("Error", {}).get("Code") if isinstance(reply, dict) else None


def _may_be_credentials(error: Exception) -> bool:
    return not _is_local(error) and (
        isinstance(error, PermissionError)
        or _s3_code(error) in ("400", *_BAD_CREDENTIALS)
        or getattr(error, "code", None) == 401  # from Google's store
        or "credentials" in str(error).lower()
    )


def _is_transient(error: BaseException) -> bool:
    return isinstance(error, Exception) and not (_is_local(error) or _permanent_errno(error))


def _is_local(error: Exception) -> bool:
    """Returns whether the error comes from this machine, as a full disk in a download does."""
    if isinstance(error, OSError):
        return error.errno in _DISK_ERRNOS or error.filename is not None
    return isinstance(error, MemoryError)


def _permanent_errno(error: Exception) -> int | None:
    """Returns the errno for a refusal by the store, which a retry would not change."""
    if "PreconditionFailed" in str(error.__cause__):
        return errno.EEXIST
    if _s3_code(error) in _BAD_CREDENTIALS:  # somebody may renew them
        return None
    code = next((code for kind, code in _REFUSALS.items() if isinstance(error, kind)), None)
    return code or (errno.EINVAL if getattr(error, "errno", None) == errno.EINVAL else None)
