"""The Ray actor that owns one host. It runs a worker, and keeps a spare with its imports done."""

import asyncio
import itertools
import os
import socket
import time
from dataclasses import dataclass
from pathlib import Path

import ray

from shoal.control.signals import Reported
from shoal.control.worker_process import WorkerProcess
from shoal.messages import Assignment, Progress, Report

_POLL_S = 1.0


@dataclass(frozen=True)
class WorkerSetup:
    trainer: str
    import_root: str  # the folder in which the coordinator found the trainer
    environment: dict[str, str]
    logs: Path
    launch: int


class Host:
    """An async actor: all of it runs on one thread, which lives as long as the actor does."""

    def __init__(self, setup: WorkerSetup, name: str) -> None:
        self._setup = setup
        prefix = f"launch-{setup.launch}-{name}"
        self._logs = (setup.logs / f"{prefix}-worker-{n}.log" for n in itertools.count(1))
        self._reports: asyncio.Queue[Reported] = asyncio.Queue()
        self._worker: WorkerProcess | None = None
        self._spare: WorkerProcess | None = None
        self._identity = (0, 0)  # the worker's generation and rank
        self._examined_at = time.monotonic()

    async def prepare(self) -> str | None:
        """Starts the first spare. Returns this host's address, or None if it lacks the run."""
        if not self._setup.logs.is_dir():
            return None
        self._keep_spare()
        return ray.util.get_node_ip_address()

    async def free_port(self) -> int:
        address = ray.util.get_node_ip_address()
        with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET) as probe:
            probe.bind((address, 0))
            return probe.getsockname()[1]

    async def launch(self, generation: int, assignment: Assignment) -> tuple[int, str]:
        """Returns the worker's process id and log."""
        await self.kill()
        worker = self._worker = self._keep_spare()
        self._spare, self._identity = None, (generation, assignment.rank)
        loop = asyncio.get_running_loop()

        def receive(report: Report) -> None:
            self._reports.put_nowait(Reported(generation, assignment.rank, report))
            # Any earlier, the spare's imports would compete with this worker's start.
            stepping = isinstance(report, Progress) and report.step > assignment.restore_step + 1
            if stepping and self._worker is worker and self._spare is None:
                self._keep_spare()

        worker.assign(assignment, lambda report: loop.call_soon_threadsafe(receive, report))
        return worker.pid, str(worker.log)

    async def poll(self) -> list[Reported]:
        """Returns as soon as there is news, and about once a second regardless."""
        try:
            reports = [await asyncio.wait_for(self._reports.get(), _POLL_S)]
        except TimeoutError:
            reports = []
        reports += [self._reports.get_nowait() for _ in range(self._reports.qsize())]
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
            worker.kill()

    async def close(self) -> None:
        await self.kill()
        if self._spare:
            self._spare.kill()

    def _keep_spare(self) -> WorkerProcess:
        if not (self._spare and self._spare.alive):
            setup = self._setup
            arguments = [setup.trainer, setup.import_root]
            self._spare = WorkerProcess(arguments, os.environ | setup.environment, next(self._logs))
        return self._spare
