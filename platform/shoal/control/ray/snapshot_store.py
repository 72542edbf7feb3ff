"""The memory in which a host keeps snapshots.

Each buffer is a file without a name, shared with the worker by its descriptor. So it outlives the
worker, and the kernel frees it however the host's process ends.
"""

import mmap
import os
import tempfile
import threading
from dataclasses import dataclass
from typing import IO

import numpy as np
import psutil

from shoal.worker.protocol import Share, SnapshotId
from shoal.worker.snapshots.messages import Claim

_SLACK_BYTES = 1 << 16  # the shares of a snapshot differ a little in their tables
_RESERVE = 0.1  # of the machine's memory; Ray kills processes when 5% is left


@dataclass(eq=False)
class Buffer:
    file: IO[bytes]
    data: np.ndarray
    index: int  # of the share that it holds, or held last
    filled: int = 0  # bytes of a buddy's copy so far
    share: Share | None = None  # once it is whole

    @classmethod
    def of_size(cls, size: int, index: int) -> "Buffer":
        if hasattr(os, "memfd_create"):
            file: IO[bytes] = os.fdopen(os.memfd_create("shoal-snapshot"), "r+b")
        else:
            file = tempfile.TemporaryFile()  # noqa: SIM115
        file.truncate(size)
        return cls(file, np.frombuffer(mmap.mmap(file.fileno(), size), np.uint8), index)


class SnapshotStore:
    """Any thread may call its methods."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._generation = 0  # the only one that may write
        self._buffers: dict[tuple[SnapshotId, int], Buffer] = {}
        self._spare: list[Buffer] = []  # new pages would each cost a fault

    def begin(self, generation: int, keep: SnapshotId | None) -> None:
        with self._lock:
            self._generation = generation
            self._keep_only(keep)

    def claim(self, claim: Claim) -> Buffer | None:
        """Returns None if the claim is from an earlier generation, or there is no room."""
        with self._lock:
            if claim.snapshot.generation != self._generation:
                return None
            self._keep_only(claim.snapshot, claim.keep)
            if buffer := self._reused(claim) or _allocated(claim):
                buffer.index, buffer.filled, buffer.share = claim.index, 0, None
                self._buffers[claim.snapshot, claim.index] = buffer
            return buffer

    def seal(self, share: Share) -> Buffer | None:
        with self._lock:
            if buffer := self._buffers.get((share.snapshot, share.index)):
                buffer.share = share
            return buffer

    def receive(
        self, share: Share, keep: SnapshotId | None, offset: int, block: np.ndarray
    ) -> bool:
        """Takes a block of another host's share, and returns whether there was room for it."""
        with self._lock:
            claim = Claim(share.snapshot, share.index, share.size, keep)
            if not (
                buffer := self._buffers.get((share.snapshot, share.index)) or self.claim(claim)
            ):
                return False
            buffer.data[offset : offset + len(block)] = block
            buffer.filled += len(block)
            buffer.share = share if buffer.filled == share.size else None
            return True

    def whole(self) -> dict[Share, Buffer]:
        with self._lock:
            return {buffer.share: buffer for buffer in self._buffers.values() if buffer.share}

    def free(self) -> None:
        with self._lock:
            self._buffers, self._spare = {}, []

    def _keep_only(self, *snapshots: SnapshotId | None) -> None:
        for key in [key for key in self._buffers if key[0] not in snapshots]:
            self._spare.append(self._buffers.pop(key))

    def _reused(self, claim: Claim) -> Buffer | None:
        fitting = (b for b in self._spare if 0 <= len(b.data) - claim.size <= 2 * _SLACK_BYTES)
        self._spare = sorted(fitting, key=lambda buffer: buffer.index == claim.index)
        return self._spare.pop() if self._spare else None


def _allocated(claim: Claim) -> Buffer | None:
    memory = psutil.virtual_memory()
    if memory.available - claim.size < _RESERVE * memory.total:
        return None
    try:
        return Buffer.of_size(claim.size + _SLACK_BYTES, claim.index)
    except OSError:  # a limit of the process's
        return None
