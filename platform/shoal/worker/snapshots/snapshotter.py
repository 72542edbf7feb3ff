"""One rank's part in taking snapshots.

A snapshot is copied between two steps, and sealed during the next: checksummed, copied to the
buddy, and acknowledged by all ranks. Only then may the snapshot before it be overwritten, and the
step of the next one be reported. So with a snapshot each step, a fault costs at most one.
"""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from shoal.tracking.events import Notice
from shoal.worker.channel import Channel
from shoal.worker.checkpointer import Checkpointer
from shoal.worker.peers import Peers
from shoal.worker.protocol import Assignment, Damaged, SnapshotId, Snapshotting
from shoal.worker.snapshots import messages
from shoal.worker.snapshots.host_link import HostLink
from shoal.worker.snapshots.messages import Outcome
from shoal.worker.snapshots.reader import SnapshotDamaged, SnapshotReader
from shoal.worker.snapshots.schedule import SnapshotCosts
from shoal.worker.snapshots.writer import ShareWriter


class Snapshotter:
    def __init__(
        self, assignment: Assignment, host: HostLink, channel: Channel, checkpointer: Checkpointer
    ) -> None:
        self._assignment, self._host, self._channel = assignment, host, channel
        self._checkpointer = checkpointer
        self._every = assignment.job.checkpoint.snapshot_every_steps
        self._peers, self._sealing_peers = Peers("snapshot", channel.mark), Peers("seal")
        self._thread = ThreadPoolExecutor(1, "seal")
        self._sealing: Future[Outcome] | None = None
        self._sealed = assignment.snapshot
        self._writer: ShareWriter | None = None
        self._costs, self._next_step = SnapshotCosts(), 0

    def restore(self, abstract: Any) -> Any:
        snapshot = self._assignment.snapshot
        assert snapshot
        try:
            reader = SnapshotReader(self._host, snapshot)
            state = reader.restore(abstract)
        except SnapshotDamaged as damage:
            self._channel.send(Damaged(snapshot.step, str(damage), in_memory=True))
            raise
        if reader.passed_over:
            text = f"a copy of snapshot {snapshot.step} was damaged or gone, so another one served"
            self._channel.send(Notice(text))
        return state

    def begin_stage(self, writer: ShareWriter) -> None:
        self.wait()
        self._host.unmap()
        self._writer, self._sealing, self._costs = writer, None, SnapshotCosts()
        self._next_step = 0

    def turn_off(self, reason: str) -> None:
        """Frees the snapshots, and takes none until the next stage."""
        self.wait()
        self._writer = self._sealing = self._sealed = None
        self._host.ask(messages.Free())
        self._host.unmap()
        if jax.process_index() == 0:
            outcome = "so a fault costs the steps since the last checkpoint"
            self._channel.send(Notice(f"snapshots are off in this stage, {outcome}: {reason}"))

    def is_due(self, step: int) -> bool:
        if not self._writer:
            return False
        if isinstance(self._every, int):
            # After a host is lost, some share has only one copy until the next snapshot.
            follows_one = self._assignment.snapshot and step == self._assignment.restore_step + 1
            return step % self._every == 0 or bool(follows_one)
        return step >= self._next_step

    def wait(self) -> None:
        """Returns once the latest snapshot is sealed on all ranks. Any thread may call it."""
        if sealing := self._sealing:
            sealing.result()

    def take(self, step: int, state: Any, step_s: float, is_finite: Callable[[], bool]) -> None:
        """Call once the step is reported. Returns when the state may be donated."""
        began = time.perf_counter()
        if self._sealing and self._sealing.result() == Outcome.NO_ROOM:
            self.turn_off("a host has too little memory free")
        if not (self._writer and self._may_follow_save(step, step_s) and is_finite()):
            return
        self._channel.enter("snapshot")
        if jax.process_index() == 0:
            self._channel.send(Snapshotting(step))
        writer, snapshot = self._writer, SnapshotId(step, self._assignment.generation)
        buffer = self._host.claim(messages.Claim(snapshot, writer.index, writer.size, self._sealed))
        if buffer is not None:
            writer.copy(state, buffer)
        paused_s = time.perf_counter() - began
        self._sealing = self._thread.submit(self._seal, writer, snapshot, buffer, paused_s)

    def _may_follow_save(self, step: int, step_s: float) -> bool:
        """No snapshot is later than a checkpoint under way, or a fault would skip that for good.

        A fixed interval waits for the checkpoint, and `auto` is put off until it is written.
        """
        if isinstance(self._every, int):
            self._checkpointer.wait_for_all_ranks()
            return True
        mine = 0 if self._checkpointer.is_saving else self._costs.interval(step_s)
        interval = self._peers.reduce(mine, lambda ranks: min(ranks) and max(ranks))
        self._next_step = step + interval
        return bool(interval)

    def _seal(
        self, writer: ShareWriter, snapshot: SnapshotId, buffer: np.ndarray | None, paused_s: float
    ) -> Outcome:
        began, cpu_began = time.perf_counter(), time.thread_time()
        outcome, copying_s = Outcome.NO_ROOM, 0.0
        if buffer is not None:
            buddy = self._assignment.buddy
            copy = buddy is not None and not writer.is_replica_of(buddy)
            share = writer.finish(snapshot, buffer)
            outcome, copying_s = self._host.ask(messages.Seal(share, self._sealed, copy))
        if (outcome := Outcome(self._sealing_peers.reduce(outcome, max))) == Outcome.SEALED:
            self._sealed = snapshot
        if jax.default_backend() == "cpu":  # the background takes its cores from the step
            paused_s += time.thread_time() - cpu_began + copying_s
        self._costs.add(paused_s, time.perf_counter() - began)
        return outcome
