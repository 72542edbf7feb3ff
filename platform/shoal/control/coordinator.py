"""The coordinator's loop: it feeds observations to the state machine, and runs its commands.

Nothing here waits for a host or for storage, so faults and requests are heard at all times.
"""

import secrets
import threading
import time
from collections.abc import Iterable
from functools import partial

from shoal.control.policy import messages
from shoal.control.policy.state import State
from shoal.control.policy.state_machine import decide
from shoal.control.ray.pool import SlicePool
from shoal.control.ray.prometheus import Gauges
from shoal.control.ray.workers import Workers
from shoal.control.storage_thread import StorageThread
from shoal.errors import StoppedUnrecorded
from shoal.job.schema import Job
from shoal.job.spec import StageSpec
from shoal.rundir.directory import RunDirectory
from shoal.rundir.lease import Lease
from shoal.storage import bucket
from shoal.tracking.recorder import Recorder
from shoal.worker.protocol import Assignment

_TICK_S = 0.2
_PAUSE_S = 2.0  # a longer gap between rounds means that the coordinator itself was stalled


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
        self._recorder, self._pool, self._stop = recorder, pool, stop
        token = secrets.token_hex(16)
        assign = partial(Assignment, job=job, specs=specs, lease=lease, launch_token=token)
        self._workers = Workers(pool, assign, job.cluster.hosts_per_slice)
        self._storage = StorageThread(RunDirectory(job.run_dir), lease, recorder, pool.wake)
        self._gauges = Gauges(job.name)
        self._observed_at = time.monotonic()

    def run(self, state: State, earlier: Iterable[messages.Observation]) -> None:
        """Observes, decides and acts until the run ends. `earlier` is observed first."""
        self._pool.exclude(frozenset(node.id for node in state.cordons.reasons))
        observations = list(earlier)
        try:
            while True:
                state, commands = decide(state, observations, time.monotonic())
                for command in commands:
                    self._execute(command)
                if state.ended:
                    break
                observations = self._observe()
            self._await_storage(is_stopping=state.stopping)
        finally:
            self._storage.abandon()

    def _observe(self) -> list[messages.Observation]:
        observations = self._pool.observe(_TICK_S)
        before, self._observed_at = self._observed_at, time.monotonic()
        if (interval_s := self._observed_at - before) > _PAUSE_S:
            observations.append(messages.Paused(interval_s))
            self._storage.excuse_pause()
        self._gauges.update(self._recorder.history)
        stop = [messages.StopRequested()] * self._stop.is_set()
        return [*observations, *self._storage.observe(), *stop]

    def _execute(self, command: messages.Command) -> None:
        match command:
            case messages.Reserve(slices):
                self._pool.reserve(slices)
            case messages.Release(number):
                self._pool.release(number)
            case messages.Exclude(node_ids):
                self._pool.exclude(node_ids)
            case messages.ListNodes():
                self._pool.list_nodes()
            case messages.Launch():
                self._storage.fence(command)
                self._workers.launch(command)
            case messages.Interrupt():
                self._workers.interrupt()
            case messages.Kill():
                self._workers.kill()
            case messages.Commit():
                self._storage.commit(command)
            case messages.Prune(kept):
                self._storage.prune(kept)
            case event:
                self._recorder.record(event)

    def _await_storage(self, is_stopping: bool) -> None:
        """The journal's last entries wait for failing storage too, but not against a stop."""
        self._storage.finish()
        while not self._storage.is_done(_TICK_S):
            is_stopping |= (
                self._stop.is_set() or messages.StopRequested() in self._storage.observe()
            )
            if is_stopping and (failure := self._storage.failure):
                bucket.stop_retrying()  # or the command's last writes would each wait for minutes
                raise StoppedUnrecorded(failure)
        self._storage.observe()  # raises what may have ended the thread
