"""Damage in the chunks of arrays, which TensorStore finds by their checksums as it reads them."""

import re
from collections import deque
from collections.abc import Iterator
from itertools import product
from typing import Any

from shoal.checkpoint.orbax_layout import ITEMS, open_arrays
from shoal.storage.outages import as_storage_errors, causes
from shoal.storage.paths import AnyPath

_READS_AHEAD = 8
# Decompression runs alongside the checksum, and may be the first to fail.
_UNDECODABLE = re.compile(
    r'(?:DATA_LOSS|FAILED_PRECONDITION|INVALID_ARGUMENT): Error reading "(.*?)" in OCDBT database'
)
_FROM_STORAGE = re.compile(r"\[(os_error|http_response|curl)_code")


def damage_behind(error: BaseException) -> str | None:
    """Returns the damage that made a read fail, or None if it failed for another reason."""
    for cause in causes(error):
        if (chunk := _UNDECODABLE.match(str(cause))) and not _FROM_STORAGE.search(str(cause)):
            return f"the chunk {chunk[1]} is not as it was written"
    return None


def find_damage(checkpoint: AnyPath) -> str | None:
    """Reads every chunk of a checkpoint whose other files are sound."""
    reads: deque[Any] = deque()
    try:
        with as_storage_errors():
            for chunk in _chunks(checkpoint):
                reads.append(chunk.read())
                if len(reads) > _READS_AHEAD:
                    reads.popleft().result()
            for read in reads:
                read.result()
    except ValueError as error:
        if damage := damage_behind(error):
            return damage
        raise
    return None


def _chunks(checkpoint: AnyPath) -> Iterator[Any]:
    for item in (checkpoint / name for name in ITEMS):
        for array in open_arrays(item).values() if item.exists() else ():
            slices = [
                [slice(start, min(start + step, size)) for start in range(0, size, step)]
                for size, step in zip(array.shape, chunk_shape(array), strict=True)
            ]
            yield from (array[index] for index in product(*slices))


def chunk_shape(array: Any) -> tuple[int, ...]:
    return tuple(array.chunk_layout.read_chunk.shape or ())
