"""The coordinator's loop: it feeds observations to the state machine, and runs its commands."""

import secrets
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain
from typing import Any

from shoal.checkpoint import commits, frozen
from shoal.control.policy import messages
from shoal.control.policy.state import State
from shoal.control.policy.state_machine import decide
from shoal.control.ray.pool import SlicePool
from shoal.control.ray.prometheus import Gauges
from shoal.job.schema import Job
from shoal.job.spec import StageSpec
from shoal.rundir import requests
from shoal.rundir.directory import RunDirectory
from shoal.rundir.lease import Lease
from shoal.storage import paths
from shoal.tracking import events
from shoal.tracking.recorder import Recorder
from shoal.worker.protocol import Assignment

_TICK_S = 0.2
_BUCKET_TICK_S = 1.0  # requests are slow, and paid for
_PAUSE_S = 2.0  # a longer gap between ticks means that the coordinator itself was stalled


class Coordinator:
    def __init__(
        self,
        job: Job,
        specs: list[StageSpec],
        lease: Lease,
        recorder: Recorder,
        pool: SlicePool,
        stop: threading.Event,
    ) -> None:
        self._lease, self._recorder, self._pool, self._stop = lease, recorder, pool, stop
        self._directory = RunDirectory(job.run_dir)
        self._assignment: Callable[..., Assignment] = partial(
            Assignment, job=job, specs=specs, lease=lease, launch_token=secrets.token_hex(16)
        )
        self._gauges = Gauges(job.name)
        self._ticked_at = self._synced_at = time.monotonic()
        self._pruner = ThreadPoolExecutor(1)  # deleting terabytes must not hold up a recovery
        self._pruning_below = 0

    def run(self, state: State, earlier: Iterable[messages.Observation]) -> None:
        """Observes, decides and acts until the run ends. `earlier` is observed first."""
        earlier = iter(earlier)
        while not state.ended:
            for observation in chain(earlier, self._observe()):
                state, commands = decide(state, observation, time.monotonic())
                for command in commands:
                    self._execute(command)
        self._recorder.flush()
        self._pruner.shutdown()

    def _observe(self) -> Iterator[messages.Observation]:
        """Yields what the pool has seen; once a tick, also users' requests and the `Tick`."""
        yield from self._pool.observe(_TICK_S)
        if (interval_s := time.monotonic() - self._ticked_at) < _TICK_S:
            return
        self._ticked_at += interval_s
        received = self._sync_storage()
        # The time in storage counts too, or a storage outage would look like a hang.
        if (stalled_s := interval_s + time.monotonic() - self._ticked_at) > _PAUSE_S:
            self._ticked_at = time.monotonic()
            yield messages.Paused(stalled_s)
        self._gauges.update(self._recorder.history)
        if self._stop.is_set():
            yield messages.StopRequested()
        for size in (request.get("resize") for request in received):
            yield messages.ResizeRequested(size) if size else messages.StopRequested()
        yield messages.Tick()

    def _execute(self, command: messages.Command) -> None:
        match command:
            case messages.Reserve(slices):
                self._pool.reserve(slices)
            case messages.Release(number):
                self._pool.release(number)
            case messages.Launch():
                self._launch(command)
            case messages.Interrupt():
                self._pool.interrupt()
            case messages.Kill():
                self._pool.kill()
                self._recorder.record(events.HostsAssigned([]))
            case messages.Commit():
                self._commit(command)
            case event:
                self._recorder.record(event)

    def _launch(self, launch: messages.Launch) -> None:
        # Each first save that was cut short may have left a part. They are listed before the fence
        # checks the lease, so that a coordinator that was paused lists none of its successor's.
        orphans = [] if launch.restore_step else [*frozen.stored_parts(self._directory.checkpoints)]
        self._lease.fence(launch.generation)
        if launch.restore_step < self._pruning_below:  # steps being deleted will be saved again
            self._pruner.submit(lambda: None).result()
        self._pruner.submit(commits.delete, orphans)
        assign = partial(
            self._assignment,
            generation=launch.generation,
            slices=len(launch.slices),
            restore_step=launch.restore_step,
            last_step=launch.last_step,
            oom_retries=launch.oom_retries,
        )
        self._recorder.record(events.HostsAssigned(self._pool.launch(launch.slices, assign)))

    def _commit(self, commit: messages.Commit) -> None:
        # Metrics first: the steps up to a committed checkpoint never run again.
        self._recorder.flush()
        self._lease.check()
        checkpoints = self._directory.checkpoints
        commits.commit(checkpoints, commit.step, commit.manifests)
        self._recorder.record(events.Committed(commit.step, list(commit.kept)))
        self._recorder.flush()
        self._pruner.submit(commits.delete, commits.withdraw(checkpoints, commit.kept))
        self._pruner.submit(lambda: commits.delete(commits.unused_parts(checkpoints, commit.kept)))
        if not self._pruning_below:
            self._pruner.submit(paths.remove_tree, self._directory.initial_weights)
        self._pruning_below = commit.step

    def _sync_storage(self) -> list[dict[str, Any]]:
        """Checks the lease, flushes the journal, and returns new stop and resize requests."""
        if self._directory.in_bucket and self._ticked_at - self._synced_at < _BUCKET_TICK_S:
            return []
        self._synced_at = self._ticked_at
        self._lease.check()
        self._recorder.flush()
        return requests.receive(self._directory.requests, self._lease.number)
