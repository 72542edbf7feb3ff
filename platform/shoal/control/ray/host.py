"""The Ray actor that owns one host. It keeps a warm fork server, and runs one worker at a time."""

import asyncio
import os
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass

import ray

from shoal.control.policy.messages import Reported
from shoal.control.ray import placement
from shoal.control.ray.fork_server import ForkServer, WorkerProcess
from shoal.errors import LeaseLost
from shoal.job.schema import Job
from shoal.rundir.directory import RunDirectory
from shoal.rundir.lease import RENEW_S, Lease
from shoal.worker.protocol import Assignment, Progress, Report

_POLL_S = 1.0
_MOUNT_S = 10.0  # a network file system shows a new folder late
_IMPORTS_S = 600.0
_BUCKET_POLL_S = 10.0  # requests are paid for


@dataclass(frozen=True)
class WorkerSetup:
    job: Job
    import_root: str  # the folder in which the coordinator found the trainer
    environment: dict[str, str]
    lease: Lease


@dataclass(frozen=True)
class Node:
    address: str
    id: str  # Ray's


class Host:
    """This async actor runs wholly on one thread, which lives as long as the actor does."""

    def __init__(self, setup: WorkerSetup, name: str) -> None:
        os.environ |= setup.environment  # the user's home, which may hold a bucket's credentials
        self._setup, self._directory = setup, RunDirectory(setup.job.run_dir)
        self._name = f"launch-{setup.lease.number}-{name}"
        self._reports: list[Reported] = []
        self._has_news = asyncio.Event()
        self._latest_progress: Report | None = None
        self._server: ForkServer | None = None
        self._worker: WorkerProcess | None = None
        self._identity = (0, 0)  # the worker's generation and rank
        self._examined_at = time.monotonic()
        self._uploads = ThreadPoolExecutor(1)

    async def locate(self) -> Node | None:
        """Returns this host's node, or None if it cannot see the run directory."""
        deadline = time.monotonic() + _MOUNT_S
        while not await asyncio.to_thread(self._sees_run_dir):
            if time.monotonic() > deadline:
                return None
            await asyncio.sleep(_POLL_S)
        self._directory.logs.mkdir(parents=True, exist_ok=True)
        self._fence = asyncio.create_task(self._close_when_superseded())
        return Node(ray.util.get_node_ip_address(), ray.get_runtime_context().get_node_id())

    async def warm_up(self) -> None:
        if not (self._server and self._server.alive):
            setup, log = self._setup, self._directory.logs / f"{self._name}-imports.log"
            environment = placement.without_multislice(os.environ)
            self._server = ForkServer(setup.import_root, environment, log)
            await asyncio.wait_for(asyncio.to_thread(self._server.warm_up, setup.job), _IMPORTS_S)

    async def free_port(self) -> int:
        address = ray.util.get_node_ip_address()
        with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET) as probe:
            probe.bind((address, 0))
            return probe.getsockname()[1]

    async def launch(self, assignment: Assignment) -> tuple[int, str]:
        """Returns the worker's process id and log."""
        await self.kill()
        await self.warm_up()
        await asyncio.to_thread(placement.wait_for_free_devices, assignment.job.cluster)
        loop, generation = asyncio.get_running_loop(), assignment.generation
        self._identity = generation, assignment.rank

        def deliver(report: Report) -> None:
            reported = Reported(generation, assignment.rank, report)
            loop.call_soon_threadsafe(self._queue, reported)

        assert self._server
        log = self._directory.logs / f"{self._name}-worker-{generation}.log"
        self._worker = WorkerProcess(self._server, assignment, log, deliver)
        return self._worker.pid, str(log)

    async def poll(self) -> list[Reported]:
        """Returns as soon as there is news, and about once a second regardless."""
        with suppress(TimeoutError):
            await asyncio.wait_for(self._has_news.wait(), _POLL_S)
        self._has_news.clear()
        reports, self._reports = self._reports, []
        if self._worker and (interval_s := time.monotonic() - self._examined_at) >= _POLL_S:
            self._examined_at += interval_s
            reports.append(Reported(*self._identity, self._worker.vitals(interval_s)))
        return reports

    async def interrupt(self) -> None:
        if self._worker:
            self._worker.interrupt()

    async def kill(self) -> None:
        if worker := self._worker:
            self._worker = None
            await asyncio.to_thread(worker.kill)
            self._uploads.submit(self._directory.publish, worker.log)

    async def close(self) -> None:
        await self.kill()
        if self._server:
            self._server.close()
        await asyncio.wrap_future(self._uploads.submit(lambda: None))

    def _queue(self, reported: Reported) -> None:
        """Progress within a phase comes twice a step, and can wait for the next poll."""
        self._reports.append(reported)
        if reported.report != self._latest_progress:
            self._has_news.set()
        if isinstance(reported.report, Progress):
            self._latest_progress = reported.report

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
