"""`shoal run --debug`: a worker's training in this process, with no Ray and no recovery."""

import bdb
import secrets
import threading
from multiprocessing import Pipe

from shoal.control.policy import messages
from shoal.control.policy.reports import MAX_SKIPPED_STEPS, describe_skipped
from shoal.control.policy.state import State
from shoal.control.storage_thread import StorageThread
from shoal.driver.preflight import CheckedJob
from shoal.errors import RunFailed
from shoal.rundir.directory import RunDirectory
from shoal.rundir.lease import Lease
from shoal.tracking import events
from shoal.tracking.recorder import Recorder
from shoal.worker import protocol
from shoal.worker.channel import Channel
from shoal.worker.generation import run_stages


class DebugRun:
    """Stands in for the coordinator: it records the worker's reports and commits its saves."""

    def __init__(
        self,
        checked: CheckedJob,
        state: State,
        lease: Lease,
        recorder: Recorder,
        stop: threading.Event,
    ) -> None:
        job, self._specs, self._lease = checked.job, checked.specs, lease
        checkpoint = job.checkpoint.model_copy(update={"snapshot_every_steps": None})
        self._job = job.model_copy(update={"checkpoint": checkpoint})
        self._rules, self._checkpoints = state.rules, state.checkpoints
        self._recorder, self._stop, self._skipped = recorder, stop, 0
        self._storage = StorageThread(RunDirectory(job.run_dir), lease, recorder, lambda: None)
        self._failure: str | None = None

    def run(self) -> None:
        self._recorder.record(events.StateChanged("running"))
        try:
            generation = 0
            while self._saved_step < self._rules.total_steps and not self._should_stop(0):
                self._train(generation := generation + 1)
                if self._failure:
                    raise RunFailed(self._failure)
        except bdb.BdbQuit:
            self._stop.set()
        except RunFailed as error:  # the user wants the traceback of an error in tracing
            raise error.__cause__ or error from None
        finally:
            self._storage.finish()
            while not (self._storage.is_done(1) or self._storage.failure):
                pass
            self._storage.abandon()
        is_done = self._saved_step == self._rules.total_steps
        self._recorder.record(events.StateChanged("finished" if is_done else "stopped"))

    @property
    def _saved_step(self) -> int:
        return max(self._checkpoints, default=0)

    def _train(self, generation: int) -> None:
        """Trains as far as the number of slices stays the same, on the most that are allowed."""
        step, (last_step, sizes) = self._saved_step, self._rules.span_after(self._saved_step)
        self._storage.fence(messages.Launch(generation, (), step, last_step, ()))
        assignment = protocol.Assignment(
            job=self._job,
            specs=self._specs,
            launch_token=secrets.token_hex(16),
            lease=self._lease,
            generation=generation,
            restore_step=step,
            saved_step=step,
            last_step=last_step,
            slices=sizes.max,
            rank=0,
            node="localhost",
            rendezvous="",
            environment={},
            debug=True,
        )
        no_host, _ = Pipe()  # only snapshots use it
        run_stages(assignment, None, Channel(self._on_report), no_host, self._should_stop)

    def _should_stop(self, _steps_trained: int) -> bool:
        if self._failure:
            raise RunFailed(self._failure)
        if messages.StopRequested() in self._storage.observe():
            self._stop.set()
        return self._stop.is_set()

    def _on_report(self, report: protocol.Report) -> None:
        match report:
            case events.Stepped(step, _, values):
                self._recorder.record(report)
                self._skipped = self._skipped + 1 if values.get("skipped") else 0
                if self._skipped >= MAX_SKIPPED_STEPS:
                    self._failure = describe_skipped(step, self._skipped)
                elif self._skipped:
                    self._recorder.record(events.Notice(describe_skipped(step, self._skipped)))
            case protocol.Saved(step, _, checksum):
                self._commit(step, checksum)
            case protocol.Damaged(step, reason):
                self._recorder.record(
                    events.Notice(f"skipping the damaged checkpoint {step}: {reason}")
                )
                self._checkpoints = tuple(kept for kept in self._checkpoints if kept < step)
                if not self._checkpoints:
                    self._failure = "every checkpoint is damaged; restore one, or pass --fresh"
            case _ if isinstance(report, events.Event):
                self._recorder.record(report)

    def _commit(self, step: int, checksum: int) -> None:
        self._storage.commit_now(messages.Commit(step, (checksum,)))
        self._checkpoints = self._rules.retained([*self._checkpoints, step])
        self._recorder.record(events.Committed(step, list(self._checkpoints)))
        self._storage.prune(self._checkpoints)
