"""Reads an object by byte ranges, so that an outage half-way costs only one range."""

import io
from collections.abc import Callable
from typing import Any, BinaryIO

from fsspec.spec import AbstractBufferedFile

_RANGE_BYTES = 8 << 20


class _RangeFile(AbstractBufferedFile):
    read_range: Callable[[int, int], bytes]

    def _fetch_range(self, start: int, end: int) -> bytes:  # fsspec's hook for subclasses
        return self.read_range(start, min(end, self.size))


def open_ranges(
    filesystem: Any, url: str, size: int, read_range: Callable[[int, int], bytes]
) -> BinaryIO:
    """Returns a seekable file whose bytes come from `read_range(start, end)`."""
    file = _RangeFile(filesystem, url, size=size, cache_type="none")
    file.read_range = read_range
    return io.BufferedReader(file, _RANGE_BYTES)  # fsspec's files have no `peek`
