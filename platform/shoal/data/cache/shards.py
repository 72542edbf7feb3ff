"""Shards: runs of tokens that can be read by range, in the cache or in the user's token files.

In the cache, a token's highest bit says that it starts a document, and the next that it carries no
loss. So one request fetches all that an example needs. A token with every bit set is padding.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import IO, NamedTuple

import numpy as np
from pydantic import BaseModel

from shoal.data.cache.store import TokenCache

_BASE, _MODULUS = 0x9E3779B97F4A7C15, 1 << 64


class Tokens(NamedTuple):
    ids: np.ndarray
    starts: np.ndarray  # whether each is the first of its document
    unscored: np.ndarray

    def part(self, start: int, stop: int) -> "Tokens":
        return Tokens(*(array[start:stop] for array in self))

    @property
    def scored(self) -> int:
        return int(np.count_nonzero(~self.starts & ~self.unscored))


class Shard(BaseModel):
    """A file in the cache, in the format above."""

    name: str
    dtype: str
    tokens: int  # with any padding
    checksum: int  # see `joint_checksum`

    @property
    def size(self) -> int:
        return self.tokens * np.dtype(self.dtype).itemsize


class Stored(BaseModel):
    """A file as it was when a launch looked at it."""

    name: str  # its path, or its name in the cache if it is a copy
    size: int
    mtime: float | None = None  # None if it is not to be compared
    is_copy: bool = False


class MegatronIndex(BaseModel):
    file: Stored
    sequences: int
    documents: int


class TokenFile(BaseModel):
    """An array of plain token ids, at an offset in one of the user's files."""

    file: Stored
    dtype: str
    tokens: int
    offset: int = 0
    row_length: int | None = None
    by_column: bool = False  # the rows are in Fortran order
    index: MegatronIndex | None = None


def dtype_for(vocab_size: int) -> str:
    return "<u2" if vocab_size < 1 << 14 else "<u4"


def encode(tokens: Tokens, dtype: str) -> np.ndarray:
    start, unscored = flags(dtype)
    return tokens.ids.astype(dtype) | tokens.starts * start | tokens.unscored * unscored


def decode(stored: np.ndarray) -> Tokens:
    start, unscored = flags(stored.dtype.str)
    stored = stored[stored != padding(stored.dtype.str)]
    return Tokens(stored & (unscored - 1), stored & start > 0, stored & unscored > 0)


def padding(dtype: str) -> int:
    return int(np.iinfo(dtype).max)


def flags(dtype: str) -> tuple[np.unsignedinteger, np.unsignedinteger]:
    """Returns the bits for a document's start and for an unscored token."""
    kind = np.dtype(dtype)
    return kind.type(1 << (8 * kind.itemsize - 1)), kind.type(1 << (8 * kind.itemsize - 2))


class ShardWriter:
    def __init__(self, file: IO[bytes], name: str, dtype: str) -> None:
        self._file, self._name, self.dtype = file, name, dtype
        self._checksum = self._tokens = 0

    def write(self, encoded: np.ndarray) -> None:
        self._file.write(encoded.tobytes())
        powers = np.full(encoded.size, _BASE, np.uint64).cumprod()  # NumPy wraps at 2**64
        self._checksum += int(powers @ encoded) * pow(_BASE, self._tokens, _MODULUS)
        self._tokens += encoded.size

    @property
    def shard(self) -> Shard:
        checksum = self._checksum % _MODULUS
        return Shard(name=self._name, dtype=self.dtype, tokens=self._tokens, checksum=checksum)


def joint_checksum(shards: Iterable[Shard]) -> tuple[int, int]:
    """Returns a polynomial hash of the shards' tokens, and their number, however they are cut."""
    checksum = tokens = 0
    for shard in shards:
        checksum += shard.checksum * pow(_BASE, tokens, _MODULUS)
        tokens += shard.tokens
    return checksum % _MODULUS, tokens


@contextmanager
def writing_shard(cache: TokenCache, key: str, dtype: str) -> Iterator[ShardWriter]:
    with cache.creating(name := f"shards/{key}.tokens") as file:
        yield ShardWriter(file, name, dtype)
