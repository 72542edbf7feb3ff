"""Opens users' text files, detecting their compression and their Unicode encoding."""

import bz2
import codecs
import gzip
import io
import json
import lzma
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from shoal.errors import JobError
from shoal.storage.paths import AnyPath

COMPRESSED = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")
# UTF-32's little-endian mark starts with UTF-16's, so it goes first.
_BOMS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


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
    try:
        with path.open("rb") as stored:
            yield io.BufferedReader(_decompressed(stored))
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        raise JobError(f"{path}: {error.strerror}; name a file that can be read") from None
    except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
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


def _decompressed(stored: Any) -> Any:
    """Picks the codec by magic bytes, since downloads often unpack a file but keep its name."""
    start = stored.peek(10)
    if start.startswith(b"\x1f\x8b\x08"):
        return gzip.GzipFile(fileobj=stored)
    if start.startswith(b"\xfd7zXZ\0"):
        return lzma.LZMAFile(stored)
    if start.startswith(b"BZh") and start[4:10] == b"1AY&SY":
        return bz2.BZ2File(stored)
    if start.startswith(b"\x28\xb5\x2f\xfd") or start[1:4] == b"\x2a\x4d\x18":
        import pyarrow

        return pyarrow.CompressedInputStream(stored, "zstd")
    return stored


def _locate_bad_bytes(path: AnyPath, encoding: str) -> str:
    with open_text(path, errors="replace") as file:
        line = next((n for n, text in enumerate(file, 1) if "\ufffd" in text), 1)
    name = encoding.removesuffix("-sig").upper()
    return f"{path}, line {line}: not {name} text; save the file as UTF-8"
