"""The Ray actor that owns one host: a warm fork server, one worker at a time, and its snapshots."""

import asyncio
import os
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from multiprocessing import Pipe
from pathlib import Path

import numpy as np
import ray

from shoal.control.policy.hosts import Node
from shoal.control.policy.messages import Reported
from shoal.control.ray import placement
from shoal.control.ray.fork_server import ForkServer, WorkerProcess, open_log
from shoal.control.ray.outbox import Outbox
from shoal.control.ray.snapshot_server import OtherHosts, SnapshotServer
from shoal.control.ray.snapshot_store import SnapshotStore
from shoal.errors import LeaseLost
from shoal.job.schema import Job
from shoal.rundir.directory import RunDirectory
from shoal.rundir.lease import RENEW_S, Lease
from shoal.worker.protocol import Assignment, Report, Share, SnapshotId, Stopped, Vitals
from shoal.worker.snapshots.messages import BLOCK_BYTES

_POLL_S = 1.0
_MOUNT_S = 10.0  # a network file system shows a new folder late
_IMPORTS_S = 600.0
_BUCKET_POLL_S = 10.0  # requests are paid for
_LAST_REPORTS_S = 2.0  # a killed worker that is stuck in a driver keeps its pipe open
_CLOSE_S = 20.0


@dataclass(frozen=True)
class WorkerSetup:
    job: Job
    import_root: str  # the folders in which the coordinator found the user's code
    environment: dict[str, str]
    lease: Lease


@dataclass
class _Worker:
    generation: int
    rank: int
    process: WorkerProcess
    snapshots: SnapshotServer
    examined_at: float
    blocks_moved: int = 0

    def vitals(self) -> Vitals | None:
        if (interval_s := time.monotonic() - self.examined_at) < _POLL_S:
            return None
        self.examined_at += interval_s
        before, self.blocks_moved = self.blocks_moved, self.snapshots.blocks_moved
        vitals = self.process.vitals(interval_s)
        return replace(vitals, busy=vitals.busy or self.blocks_moved > before)


class Host:
    """This async actor's methods run on one thread, which lives as long as the actor does."""

    def __init__(self, setup: WorkerSetup, name: str) -> None:
        os.environ |= setup.environment  # the user's home, which may hold a bucket's credentials
        self._setup, self._directory = setup, RunDirectory(setup.job.run_dir)
        self._name = f"launch-{setup.lease.number}-{name}"
        self._snapshots, self._uploads = SnapshotStore(), ThreadPoolExecutor(1)
        self._server: ForkServer | None = None
        self._worker: _Worker | None = None
        self._killed: WorkerProcess | None = None  # it may take long to exit
        self._killed_up_to = 0  # a generation

    async def locate(self) -> Node | None:
        """Returns this host's node, or None if it cannot see the run directory."""
        deadline = time.monotonic() + _MOUNT_S
        while not await asyncio.to_thread(self._sees_run_dir):
            if time.monotonic() > deadline:
                return None
            await asyncio.sleep(_POLL_S)
        self._outbox, self._launching = Outbox(), asyncio.Lock()
        self._fence = asyncio.create_task(self._close_when_superseded())
        return Node(ray.util.get_node_ip_address(), ray.get_runtime_context().get_node_id())

    async def warm_up(self) -> None:
        if not (self._server and self._server.alive):
            setup, log = self._setup, self._directory.logs / f"{self._name}-imports.log"
            environment = placement.without_multislice(os.environ) | setup.job.cluster.env
            self._server = ForkServer(setup.import_root, environment, log)
            await asyncio.wait_for(asyncio.to_thread(self._server.warm_up, setup.job), _IMPORTS_S)

    async def free_port(self) -> int:
        address = ray.util.get_node_ip_address()
        with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET) as probe:
            probe.bind((address, 0))
            return probe.getsockname()[1]

    async def launch(self, assignment: Assignment, others: OtherHosts) -> tuple[int, str] | None:
        """Returns the worker's process id and log, or None if its generation is already over."""
        log = self._directory.logs / f"{self._name}-worker-{assignment.generation}.log"
        async with self._launching:
            if self._killed:
                await asyncio.to_thread(self._killed.await_exit)
            await self.warm_up()
            await asyncio.to_thread(placement.wait_for_free_devices, assignment.job.cluster)
            with await asyncio.to_thread(open_log, log) as output:
                if assignment.generation <= self._killed_up_to:
                    return None
                self._worker = self._start(assignment, others, log, output.fileno())
        return self._worker.process.pid, str(log)

    async def poll(self, heartbeat_s: float) -> list[Reported]:
        """Returns as soon as there is news, and after `heartbeat_s` regardless."""
        reports = await self._outbox.take(heartbeat_s)
        if (worker := self._worker) and (vitals := worker.vitals()):
            reports.append(Reported(worker.generation, worker.rank, vitals))
        return reports

    async def interrupt(self) -> None:
        if self._worker:
            self._worker.process.interrupt()

    async def kill(self, generation: int, rank: int) -> None:
        """The answer is the report `Stopped`, which thus follows all of the worker's own."""
        self._killed_up_to = generation
        await self._kill_worker()
        self._outbox.put(Reported(generation, rank, Stopped(tuple(self._snapshots.whole()))))

    async def receive_block(
        self, share: Share, keep: SnapshotId | None, offset: int, block: np.ndarray
    ) -> bool:
        return self._snapshots.receive(share, keep, offset, block)

    async def read_block(self, share: Share, offset: int) -> np.ndarray | bytes:
        buffer = self._snapshots.whole().get(share)
        return buffer.data[offset : min(share.size, offset + BLOCK_BYTES)] if buffer else b""

    async def close(self) -> None:
        await self._kill_worker()
        self._snapshots.free()
        if self._server:
            self._server.close()
        with suppress(TimeoutError):
            await asyncio.wait_for(asyncio.wrap_future(self._uploads.submit(int)), _CLOSE_S)

    def _start(self, assignment: Assignment, others: OtherHosts, log: Path, output: int) -> _Worker:
        generation, rank = assignment.generation, assignment.rank

        def deliver(report: Report) -> None:
            self._outbox.put(Reported(generation, rank, report))

        assert self._server
        self._snapshots.begin(generation, assignment.snapshot)
        await_report = partial(self._outbox.await_receipt, generation)
        snapshots = SnapshotServer(self._snapshots, others, rank, await_report)
        ours, theirs = Pipe()
        with theirs:
            process = WorkerProcess(
                self._server, assignment, log, (output, theirs.fileno()), deliver
            )
        threading.Thread(target=snapshots.serve, args=[ours], daemon=True).start()
        return _Worker(generation, rank, process, snapshots, time.monotonic())

    async def _kill_worker(self) -> None:
        if worker := self._worker:
            self._worker, self._killed = None, worker.process
            await asyncio.to_thread(worker.process.kill, _LAST_REPORTS_S)
            self._uploads.submit(self._directory.publish, worker.process.log)

    def _sees_run_dir(self) -> bool:
        """Checks this launch's lease, since a local disk may hold an older run of that name."""
        with suppress(OSError, LeaseLost):
            self._setup.lease.check()
            return True
        return False

    async def _close_when_superseded(self) -> None:
        """A coordinator that is paused or cut off cannot end its workers for its successor."""
        with suppress(LeaseLost):
            while True:
                await asyncio.sleep(_BUCKET_POLL_S if self._directory.in_bucket else RENEW_S)
                with suppress(OSError):
                    await asyncio.to_thread(self._setup.lease.check)
        await self.close()
