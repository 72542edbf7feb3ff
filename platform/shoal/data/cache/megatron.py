"""Finds documents in Megatron's `.idx` by a few small reads, since it can be gigabytes long.

After the header come each sequence's length (int32), each sequence's byte offset in the `.bin`
(int64), and each document's first sequence (int64, with one entry more than there are documents).
"""

import struct
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from shoal.data.cache.shards import MegatronIndex

HEADER = struct.Struct("<9sQBQQ")  # magic, version, dtype code, sequences, documents + 1
_PROBE = 16  # documents in one read of the search, beyond those that the range is likely to hold
_INTERPOLATIONS = 6  # enough for even lengths; after these, every other step bisects


def pointers_offset(sequences: int) -> int:
    return HEADER.size + 4 * sequences


def documents_offset(sequences: int) -> int:
    return HEADER.size + 12 * sequences


@dataclass(frozen=True)
class DocumentStarts:
    index: MegatronIndex
    read: Callable[[int, int], bytes]  # a range of the `.idx`
    tokens: int
    itemsize: int

    def within(self, start: int, stop: int) -> np.ndarray:
        """Returns the offsets of the documents that start after `start` and before `stop`."""
        count = _PROBE + 2 * (stop - start) * self.index.documents // self.tokens
        first, offsets = self._around(start, count)
        while offsets[-1] < stop and (unread := first + len(offsets)) < self.index.documents:
            offsets = np.append(offsets, self._offsets(unread, unread + len(offsets)))
        return offsets[(start < offsets) & (offsets < stop)]

    def _around(self, token: int, count: int) -> tuple[int, np.ndarray]:
        """Returns a run of documents that holds the token: the first's number, and their offsets.

        It is an interpolation search, since each read may be a request to a bucket.
        """
        (low, low_at), (high, high_at), step = (0, 0), (self.index.documents, self.tokens), 0
        while True:
            bisects = (step := step + 1) > _INTERPOLATIONS and step % 2
            share = 0.5 if bisects else (token - low_at) / (high_at - low_at)
            first = max(low, low + int(share * (high - low)) - _PROBE // 2)
            offsets = self._offsets(first, first + count)
            if offsets[0] > token and first > low:
                high, high_at = first, int(offsets[0])
            elif offsets[-1] <= token and first + len(offsets) < high:
                low, low_at = first + len(offsets) - 1, int(offsets[-1])
            else:
                return first, offsets

    def _offsets(self, first: int, stop: int) -> np.ndarray:
        """Returns where these documents start, in tokens."""
        sequences, stop = self.index.sequences, min(stop, self.index.documents)
        if self.index.documents == sequences:
            return self._entries(pointers_offset(sequences), first, stop) // self.itemsize
        firsts = self._entries(documents_offset(sequences), first, stop).clip(0, sequences - 1)
        low, high = int(firsts.min()), int(firsts.max())
        pointers = self._entries(pointers_offset(sequences), low, high + 1)
        return pointers[firsts - low] // self.itemsize

    def _entries(self, table: int, first: int, stop: int) -> np.ndarray:
        return np.frombuffer(self.read(table + 8 * first, table + 8 * stop), "<i8")
