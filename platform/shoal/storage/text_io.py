"""Opens users' text files, detecting their compression and their Unicode encoding."""

import bz2
import codecs
import gzip
import io
import json
import lzma
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from shoal.errors import JobError
from shoal.storage.bucket import BucketPath
from shoal.storage.paths import AnyPath

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

COMPRESSED = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")
# UTF-32's little-endian mark starts with UTF-16's, so it goes first.
_BOMS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_HEAD_BYTES = 1 << 16
_ZSTD_WINDOW_LOG = 31  # as `zstd --long=31` writes, for the Pushshift dumps among others


class Head(NamedTuple):
    """The start of a file, decompressed."""

    content: bytes
    is_compressed: bool

    @property
    def text(self) -> str:
        return self.content.decode(encoding_of(self.content), "replace")


@contextmanager
def open_text(path: AnyPath, errors: str = "strict") -> Iterator[io.TextIOWrapper]:
    """Opens the file as text, with no byte-order mark and with universal newlines."""
    with open_bytes(path) as raw:
        encoding = encoding_of(raw.peek(4))
        try:
            yield io.TextIOWrapper(raw, encoding, errors)
        except UnicodeDecodeError:
            raise JobError(_locate_bad_bytes(path, encoding)) from None


@contextmanager
def open_bytes(path: AnyPath) -> Iterator[io.BufferedReader]:
    """Opens the file decompressed. A missing or damaged file raises `JobError`."""
    stored: Any  # both kinds of path give a buffered reader
    with _faults(path), path.open("rb") as stored:
        decompress = _codec(stored.peek(10))
        yield io.BufferedReader(decompress(stored) if decompress else stored, _HEAD_BYTES)


def read_head(path: AnyPath) -> Head:
    with _faults(path):
        if isinstance(path, BucketPath):  # `open` would fetch far more
            size = min(path.stat().st_size, _HEAD_BYTES)
            content = path.read_bytes(0, size) if size else b""
        else:
            with path.open("rb") as stored:
                content = stored.read(_HEAD_BYTES)
    if not _codec(content):
        return Head(content, is_compressed=False)
    with open_bytes(path) as stream:
        return Head(stream.read(_HEAD_BYTES), is_compressed=True)


@contextmanager
def _faults(path: AnyPath) -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        raise JobError(f"{path}: {error.strerror}; name a file that can be read") from None
    except (EOFError, OSError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
        if getattr(error, "errno", None) is not None:  # the storage's fault, not the file's
            raise
        raise JobError(f"{path}: damaged or cut short ({error}); copy it again") from None


def read_json(path: AnyPath) -> dict[str, Any]:
    with open_text(path) as file:
        try:
            content = json.load(file)
        except json.JSONDecodeError as error:
            raise JobError(f"{path}, line {error.lineno}: not JSON ({error.msg})") from None
    if not isinstance(content, dict):
        raise JobError(f"{path}: should hold a JSON object")
    return content


def encoding_of(start: bytes) -> str:
    """Returns the encoding that a file's byte-order mark names, or else UTF-8."""
    return next((name for mark, name in _BOMS.items() if start.startswith(mark)), "utf-8-sig")


def _codec(start: bytes) -> Callable[[Any], Any] | None:
    """Picks the codec by magic bytes, since downloads often unpack a file but keep its name."""
    if start.startswith(b"\x1f\x8b\x08"):
        return gzip.open
    if start.startswith(b"\xfd7zXZ\0"):
        return lzma.open
    if start.startswith(b"BZh") and start[4:10] == b"1AY&SY":
        return bz2.open
    if start.startswith(b"\x28\xb5\x2f\xfd") or start[1:4] == b"\x2a\x4d\x18":
        options: dict[int, int] = {zstd.DecompressionParameter.window_log_max: _ZSTD_WINDOW_LOG}
        return lambda stored: zstd.open(stored, options=options)
    return None


def _locate_bad_bytes(path: AnyPath, encoding: str) -> str:
    with open_text(path, errors="replace") as file:
        line = next((n for n, text in enumerate(file, 1) if "\ufffd" in text), 1)
    name = encoding.removesuffix("-sig").upper()
    return f"{path}, line {line}: not {name} text; save the file as UTF-8"
