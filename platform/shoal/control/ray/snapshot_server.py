"""Answers a worker's requests about snapshots, and moves shares between hosts through Ray."""

import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from multiprocessing.connection import Connection
from multiprocessing.reduction import send_handle
from typing import Any

import ray
from ray.exceptions import RayError

from shoal.control.ray.snapshot_store import Buffer, SnapshotStore
from shoal.worker.protocol import Share
from shoal.worker.snapshots import messages
from shoal.worker.snapshots.messages import BLOCK_BYTES, Outcome

_BLOCKS_IN_FLIGHT = 2  # they pass through Ray's object store, which may be small
_HOLDERS_TRIED = 4
_FETCH_TIMEOUT_S = 60.0


@dataclass(frozen=True)
class OtherHosts:
    """They go by their actors' names, so that a host connects only to those that it needs."""

    buddy: str | None
    holders: Any  # a reference to the names of the hosts with each share of the snapshot to restore


class SnapshotServer:
    def __init__(
        self,
        store: SnapshotStore,
        others: OtherHosts,
        rank: int,
        await_report: Callable[[int], None],
    ) -> None:
        """`await_report` returns once the coordinator knows that it may resume from that step."""
        self._store, self._others = store, others
        self._rank, self._await_report = rank, await_report
        self._actor: Callable[[Any], Any] = cache(ray.get_actor)
        self.blocks_moved = 0

    def serve(self, worker: Connection) -> None:
        """Returns when the worker has ended."""
        with worker, suppress(EOFError, OSError):
            while True:
                reply, buffers = self._answer(worker.recv())
                worker.send(reply)
                for buffer in buffers:
                    send_handle(worker, buffer.file.fileno(), None)

    def _answer(self, request: messages.Request) -> tuple[Any, list[Buffer]]:
        match request:
            case messages.Claim():
                buffer = self._store.claim(request)
                return bool(buffer), [buffer] if buffer else []
            case messages.Seal():
                return self._seal(request), []
            case messages.Free():
                self._store.free()
                return None, []
            case messages.OpenLocal(snapshot):
                held = {s: b for s, b in self._store.whole().items() if s.snapshot == snapshot}
                return list(held), list(held.values())
            case messages.Locate(index):
                holders = self._holders[index]
                start = self._rank % max(1, len(holders))
                return [*holders[start:], *holders[:start]][:_HOLDERS_TRIED], []
            case messages.Fetch():
                return self._fetch(request), []

    def _seal(self, request: messages.Seal) -> tuple[Outcome, float]:
        began, buffer = time.process_time(), self._store.seal(request.share)
        outcome = Outcome.SEALED if buffer else Outcome.NOT_COPIED
        if buffer and request.copy_to_buddy:
            outcome = self._copy_to_buddy(request, buffer)
        copying_s = 2 * (time.process_time() - began)  # this host also receives as much
        if self._rank == 0:
            self._await_report(request.share.snapshot.step)
        return outcome, copying_s

    def _copy_to_buddy(self, request: messages.Seal, buffer: Buffer) -> Outcome:
        share, calls = request.share, deque[Any]()
        with suppress(RayError, ValueError):
            receive = self._actor(self._others.buddy).receive_block
            for offset in range(0, share.size, BLOCK_BYTES):
                block = buffer.data[offset : min(share.size, offset + BLOCK_BYTES)]
                calls.append(receive.remote(share, request.keep, offset, block))
                if len(calls) == _BLOCKS_IN_FLIGHT and not ray.get(calls.popleft()):
                    return Outcome.NO_ROOM
                self.blocks_moved += 1
            return Outcome.SEALED if all(ray.get(list(calls))) else Outcome.NO_ROOM
        return Outcome.NOT_COPIED

    def _fetch(self, request: messages.Fetch) -> bytes:
        with suppress(RayError, ValueError):  # the latter if no actor has that name any more
            call = self._actor(request.host).read_block.remote(request.share, request.offset)
            block = ray.get(call, timeout=_FETCH_TIMEOUT_S)
            self.blocks_moved += 1
            return bytes(block)
        return b""

    @cached_property
    def _holders(self) -> dict[int, list[tuple[str, Share]]]:
        return ray.get(self._others.holders)
