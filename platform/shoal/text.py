"""Reads users' text files, whatever editor saved them."""

import codecs
import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from shoal.errors import JobError

# UTF-32's little-endian mark starts with UTF-16's, so it goes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


@contextmanager
def open_text(path: Path) -> Iterator[io.TextIOWrapper]:
    """The file's text, with no byte-order mark and every line ending as a newline."""
    try:
        with path.open("rb") as raw:
            encoding = encoding_of(raw.peek(4))
            with io.TextIOWrapper(raw, encoding) as file:
                try:
                    yield file
                except UnicodeError:
                    raise JobError(_locate_bad_bytes(path, encoding)) from None
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        raise JobError(f"{path}: {error.strerror}; name a file that can be read") from None


def encoding_of(start: bytes) -> str:
    return next((name for mark, name in _MARKS.items() if start.startswith(mark)), "utf-8-sig")


def _locate_bad_bytes(path: Path, encoding: str) -> str:
    with path.open(encoding=encoding, errors="replace") as file:
        line = next((n for n, text in enumerate(file, 1) if "\ufffd" in text), 1)
    name = encoding.removesuffix("-sig").upper()
    return f"{path}, line {line}: not {name} text; save the file as UTF-8"
