"""Reads pre-tokenized files: `.npy` arrays, and raw `.bin` files."""

import io
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from shoal.data.ingest.files import kind_of
from shoal.errors import JobError
from shoal.job.data import Data
from shoal.storage.paths import AnyPath

_BLOCK = 1 << 22
_HEADERS = {1: np.lib.format.read_array_header_1_0, 2: np.lib.format.read_array_header_2_0}


@dataclass(frozen=True)
class IdFile:
    file: AnyPath
    dtype: np.dtype
    shape: tuple[int, ...]
    offset: int = 0
    by_column: bool = False

    @classmethod
    def open(cls, file: AnyPath, data: Data, vocab_size: int) -> Self:
        found = cls._npy(file) if kind_of(file) == "npy" else cls._raw(file, data, vocab_size)
        if found.dtype.kind not in "iu" or len(found.shape) not in (1, 2):
            raise JobError(
                f"{file}: holds {found.dtype} of shape {found.shape}; "
                "save integers in one or two dimensions"
            )
        if found.rows and (width := found.shape[1]) != data.seq_len + 1:
            raise JobError(
                f"{file}: has rows of {width} tokens, but data.seq_len = {data.seq_len} "
                f"needs {data.seq_len + 1}; set data.seq_len to {width - 1}"
            )
        if found.offset + found.size * found.dtype.itemsize != file.stat().st_size:
            raise JobError(f"{file}: its size fits no array of {found.dtype}; copy it again")
        return found

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def rows(self) -> int:
        return self.shape[0] if len(self.shape) == 2 else 0

    def blocks(self) -> Iterator[np.ndarray]:
        with self.file.open("rb") as stored:
            stored.seek(self.offset)
            if self.by_column and self.size:
                yield np.frombuffer(stored.read(), self.dtype).reshape(self.shape[::-1]).T.ravel()
            while block := stored.read(_BLOCK * self.dtype.itemsize):
                yield np.frombuffer(block, self.dtype)

    @classmethod
    def _npy(cls, file: AnyPath) -> Self:
        with file.open("rb") as stored:
            try:
                shape, by_column, dtype = _HEADERS[np.lib.format.read_magic(stored)[0]](stored)
            except (ValueError, KeyError) as error:
                raise JobError(
                    f"{file}: not a readable .npy array ({error}); use np.save"
                ) from None
            return cls(file, dtype, shape, stored.seek(0, io.SEEK_CUR), by_column)

    @classmethod
    def _raw(cls, file: AnyPath, data: Data, vocab_size: int) -> Self:
        """Infers the dtype: narrow ids that are read as wider ones are far past any vocabulary.

        It tests the median, so that one bad id cannot make a wide file pass for a narrow one.
        """
        size = file.stat().st_size
        with file.open("rb") as stored:
            start = stored.read(_BLOCK)

        def fits(dtype: str) -> bool:
            whole = size % np.dtype(dtype).itemsize == 0
            return (
                whole and bool(start) and bool(np.median(np.frombuffer(start, dtype)) < vocab_size)
            )

        widest = next(filter(fits, ("uint64", "uint32")), "uint16")
        dtype = np.dtype(data.token_dtype or widest)
        return cls(file, dtype, (size // dtype.itemsize,))
