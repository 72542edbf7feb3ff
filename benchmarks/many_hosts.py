"""The coordinator's CPU time with thousands of hosts, whose steps take a second.

The coordinator, its pool, its journal and each call through Ray are the real ones. One actor plays
all the hosts, with a real outbox for each, and nothing is placed or trained.
"""

import argparse
import asyncio
import tempfile
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import ray
import rich.console

import shoal
from harness import small_moe
from shoal.control.coordinator import Coordinator
from shoal.control.policy.hosts import Node
from shoal.control.policy.messages import Reported
from shoal.control.policy.rules import Rules
from shoal.control.policy.state import State
from shoal.control.ray import placement, pool
from shoal.control.ray.cluster import private_cluster
from shoal.control.ray.host import WorkerSetup
from shoal.control.ray.outbox import Outbox
from shoal.driver.preflight import check_job
from shoal.rundir.directory import RunDirectory
from shoal.rundir.lease import hold
from shoal.tracking.console import Console
from shoal.tracking.events import Stepped
from shoal.tracking.history import History
from shoal.tracking.journal import JournalWriter
from shoal.tracking.recorder import Recorder
from shoal.worker import protocol

SAVE_EVERY = 20


class SimulatedHosts:
    """Has the methods of `Host`, each with the host's name as one more argument."""

    def __init__(self) -> None:
        self._outboxes: dict[str, Outbox] = {}
        self._names: dict[int, str] = {}  # by rank
        self._generation = self._step = 0
        self._stopping = False

    async def locate(self, name: str) -> Node:
        self._outboxes[name] = Outbox()
        return Node(name, name)

    async def warm_up(self, name: str) -> None: ...

    async def close(self, name: str) -> None: ...

    async def free_port(self, name: str) -> int:
        return 1

    async def launch(
        self, name: str, assignment: protocol.Assignment, _: object
    ) -> tuple[int, str]:
        self._generation, self._names[assignment.rank] = assignment.generation, name
        if len(self._names) == assignment.slices * assignment.job.cluster.hosts_per_slice:
            self._step = assignment.restore_step
            self._training = asyncio.create_task(self._train())
        return 1, "log"

    async def poll(self, name: str, heartbeat_s: float) -> list[Reported]:
        reports = await self._outboxes[name].take(heartbeat_s)
        return [
            *reports,
            *(Reported(r.generation, r.rank, protocol.Vitals(True, False)) for r in reports[:1]),
        ]

    async def interrupt(self, name: str) -> None:
        self._stopping = True

    async def kill(self, name: str, generation: int, rank: int) -> None:
        self._training.cancel()
        self._names.pop(rank)
        share = protocol.Share(protocol.SnapshotId(self._step, generation), 0, 1, 0, 0, 0)
        self._outboxes[name].put(Reported(generation, rank, protocol.Stopped((share,))))

    async def crash(self) -> None:
        self._send(7, protocol.Exited(-9))

    async def _train(self) -> None:
        while True:
            began, step = time.monotonic(), self._step + 1
            for rank in self._names:
                self._send(rank, protocol.Progress("step", step))
                if step % 10 == 0:
                    self._send(rank, protocol.Pace(0.001, 0.001))
            await asyncio.sleep(began + 1 - time.monotonic())
            self._step, values = step, {"loss": 1.0, "step_time_s": 1.0, "tokens_per_s": 1.0}
            (
                self._send(0, Stepped(step, "sparse", values)),
                self._send(0, protocol.Snapshotting(step)),
            )
            for rank in self._names if self._stopping or step % SAVE_EVERY == 0 else ():
                self._send(rank, protocol.Saved(step, self._stopping, 0))
            if self._stopping:
                return

    def _send(self, rank: int, report: protocol.Report) -> None:
        self._outboxes[self._names[rank]].put(Reported(self._generation, rank, report))


class OneHost:
    def __init__(self, hosts: Any, name: str, *_: object) -> None:
        self._hosts, self._name = hosts, name

    def __getattr__(self, method: str) -> Any:
        return SimpleNamespace(remote=partial(getattr(self._hosts, method).remote, self._name))


def observe(history: History, hosts: Any, steps: int, stop: threading.Event) -> None:
    def until(condition: Callable[[], Any]) -> None:
        while not condition():
            time.sleep(0.05)

    until(lambda: history.step >= 5)
    began, cpu_began = time.monotonic(), time.process_time()
    until(lambda: history.step >= 5 + steps)
    seconds, cpu_s = time.monotonic() - began, time.process_time() - cpu_began
    print(f"{steps} steps in {seconds:.1f} s: the coordinator used {cpu_s / seconds:.2f} cores")
    cpu_began = time.process_time()
    hosts.crash.remote()
    until(lambda: history.incidents and history.incidents[-1].over)
    print(f"A recovery took it {time.process_time() - cpu_began:.1f} s of CPU time")
    stop.set()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--slices", type=int, default=4000)
    parser.add_argument("--hosts-per-slice", type=int, default=1)
    parser.add_argument("--steps", type=int, default=60)
    given = parser.parse_args()
    size = {"cluster.slices": given.slices, "cluster.hosts_per_slice": given.hosts_per_slice}
    reservation = SimpleNamespace(
        actor_options=lambda: [{}] * given.hosts_per_slice, alternative=lambda: None, release=int
    )
    with tempfile.TemporaryDirectory() as folder, private_cluster(cpus=1):
        job = shoal.load_job(small_moe(Path(folder), size))
        specs, directory = check_job(job).specs, RunDirectory(job.run_dir)
        hosts = (
            ray.remote(SimulatedHosts)
            .options(max_concurrency=10**5, enable_task_events=False)
            .remote()
        )
        with (
            hold(directory.lease, 1) as lease,
            mock.patch.object(placement, "Reservation", return_value=reservation),
            mock.patch.object(pool, "start_actor", partial(OneHost, hosts)),
            mock.patch.object(ray, "kill"),
            pool.SlicePool(WorkerSetup(job, "", {}, lease)) as slices,
        ):
            history, stop = History(), threading.Event()
            quiet = Console(rich.console.Console(quiet=True))
            recorder = Recorder(JournalWriter(directory.journal, lease.check), history, quiet)
            threading.Thread(target=observe, args=(history, hosts, given.steps, stop)).start()
            Coordinator(job, specs, lease, recorder, slices, stop).run(State(Rules.of(job)), [])


if __name__ == "__main__":
    main()
