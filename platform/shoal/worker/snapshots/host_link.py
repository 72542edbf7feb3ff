"""A worker's connection to its host's snapshots."""

import os
import threading
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from typing import Any

import numpy as np

from shoal.worker.protocol import Share, SnapshotId
from shoal.worker.snapshots import huge_pages, messages

_MAPPED = 4  # a host's buffers: two of its own and two of its buddy's


class HostLink:
    def __init__(self, connection: Connection) -> None:
        self._connection, self._lock = connection, threading.RLock()
        self._mapped: dict[int, np.ndarray] = {}  # by inode; mapping anew would fault in each page

    def ask(self, request: messages.Request) -> Any:
        with self._lock:
            self._connection.send(request)
            return self._connection.recv()

    def claim(self, request: messages.Claim) -> np.ndarray | None:
        """Returns a buffer to fill, or None if the host has no memory to spare."""
        with self._lock:
            return self._receive_buffer() if self.ask(request) else None

    def local_shares(self, snapshot: SnapshotId) -> dict[Share, np.ndarray]:
        with self._lock:
            shares = self.ask(messages.OpenLocal(snapshot))
            return {share: self._receive_buffer() for share in shares}

    def unmap(self) -> None:
        """Lets the memory of buffers go that the host has given up."""
        self._mapped.clear()

    def _receive_buffer(self) -> np.ndarray:
        with os.fdopen(recv_handle(self._connection), "r+b") as file:
            if (inode := os.fstat(file.fileno()).st_ino) not in self._mapped:
                if len(self._mapped) == _MAPPED:
                    self.unmap()
                self._mapped[inode] = huge_pages.map_file(file.fileno())
        return self._mapped[inode]
