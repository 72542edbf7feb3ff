"""One launch of a job: check it, take the run directory, and coordinate until it ends."""

import os
import shlex
import shutil
import signal
import sys
import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from shoal import resume
from shoal.control.machine import State
from shoal.control.rules import Rules
from shoal.errors import JobError, LeaseLost, RunFailed, ShoalError
from shoal.job.schema import Job
from shoal.preflight import CheckedJob, check_job
from shoal.rundir import commits
from shoal.rundir.directory import RunDirectory
from shoal.rundir.lease import Lease, await_vacancy
from shoal.tracking import events, store
from shoal.tracking.console import Console
from shoal.tracking.history import History
from shoal.tracking.journal import JournalWriter, read_journal
from shoal.tracking.recorder import Recorder
from shoal.tracking.tracker import tracking
from shoal.trainer import find_trainer

_RAY_WORKING_DIRS = "/runtime_resources/working_dir_files/"
_SCREEN_BYTES = 1 << 30  # of a checkpoint to checksum here; the hosts check all of it


class Launch:
    def __init__(self, job: Job, address: str | None, fresh: bool) -> None:
        self._job, self._address, self._fresh = job, address, fresh
        self._directory = RunDirectory(job.run_dir)
        self._uri = store.tracking_uri(job)
        self._console = Console()
        self._stop = threading.Event()
        self._notices: list[str] = []
        self.interrupted = False  # by Ctrl-C

    def run(self) -> History:
        directory = self._directory
        self._check_storage()
        number = await_vacancy(directory.lease)
        checked = check_job(self._job)
        if self._fresh and directory.exists():
            await_vacancy(directory.lease)
            self._console.say(f"The old run is now in {directory.move_aside()}")
            number = 1
        directory.check_format()
        history = History(read_journal(directory.journal))
        state = State(Rules.of(self._job), self._sound_checkpoints(history), len(history.incidents))
        checked, launched = self._continue(checked, history, number, state.committed_step)

        directory.create()
        with Lease(directory.lease, number) as lease, self._stopping_on_signals():
            recorder = Recorder(
                JournalWriter(directory.journal, lease.check), history, self._console
            )
            for event in (launched, *map(events.Notice, self._notices)):
                recorder.record(event)
            recorder.flush()
            with tracking(directory, number, self._uri, self._console.warn), _outcome(recorder):
                if state.committed_step >= state.rules.total_steps:
                    recorder.record(events.StateChanged("finished"))
                else:
                    self._coordinate(checked, state, lease, recorder)
        self._sign_off(history)
        return history

    def _coordinate(
        self, checked: CheckedJob, state: State, lease: Lease, recorder: Recorder
    ) -> None:
        from shoal.control import cluster, coordinator, host, pool  # Ray takes a second to import

        job, directory = self._job, self._directory
        checked.prepare_data()
        with self._console, cluster.connected(job, self._address) as environment:
            prefix = f"launch-{lease.number}"
            setup = host.WorkerSetup(
                job.trainer, _import_root(job), environment, directory.logs, prefix
            )
            slices = pool.SlicePool(job.cluster, setup)
            try:
                coordinator.Coordinator(
                    job, checked.specs, lease, recorder, slices, self._stop
                ).run(state)
            finally:
                slices.close()
        shutil.rmtree(directory.executables, ignore_errors=True)

    def _check_storage(self) -> None:
        self._directory.check_usable()
        for key, place in (("run_dir", self._job.run_dir), ("tracking.uri", self._uri)):
            if _RAY_WORKING_DIRS in os.path.realpath(place.removeprefix("sqlite:///")) and (
                key == "run_dir" or store.local_database(place)
            ):
                raise JobError(
                    f"{key} = {place!r} is inside this Ray job's temporary working directory, and "
                    f"would vanish with it; set {key} to an absolute path on lasting storage"
                )

    def _sound_checkpoints(self, history: History) -> tuple[int, ...]:
        """Without the newest ones, if they are visibly damaged."""
        folder = self._directory.checkpoints
        steps = sorted({*commits.committed_steps(folder), *history.checkpoints})
        while steps and (
            damage := commits.find_damage(folder / str(steps[-1]), read_limit=_SCREEN_BYTES)
        ):
            self._notices.append(f"skipping the damaged checkpoint {steps.pop()}: {damage}")
        if self._notices and not steps:
            raise RunFailed(
                "\n".join([f"every checkpoint in {folder} is damaged:", *self._notices])
                + "\nNothing was changed. Restore one, or pass --fresh to start anew"
            )
        return tuple(steps)

    def _continue(
        self, checked: CheckedJob, history: History, number: int, step: int
    ) -> tuple[CheckedJob, events.Launched]:
        run_id = uuid.uuid4().hex
        if before := history.launch:
            if step:
                checked, notes = resume.continued(checked, before, step)
                self._notices += notes
            # Before the first checkpoint nothing is at stake: another job is simply another run.
            if step or resume.is_same_job(checked, before):
                run_id = before.run_id
        stages = [spec.model_dump(mode="json") for spec in checked.specs]
        job = store.stored_job(self._job, self._uri)
        launched = events.Launched(
            number, run_id, job, checked.model, checked.weights, stages, step
        )
        return checked, launched

    @contextmanager
    def _stopping_on_signals(self) -> Iterator[None]:
        def handle(number: int, _: object) -> None:
            if number == signal.SIGINT and self.interrupted:
                raise KeyboardInterrupt
            self.interrupted |= number == signal.SIGINT
            self._stop.set()
            # From a thread, since the signal may have come in the middle of other output.
            text = "Saving, then stopping. Ctrl-C stops without saving."
            threading.Thread(target=self._console.say, args=[text]).start()

        handled = (signal.SIGINT, signal.SIGTERM)
        if threading.current_thread() is not threading.main_thread():
            handled = ()
        before = {number: signal.signal(number, handle) for number in handled}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler or signal.SIG_DFL)

    def _sign_off(self, history: History) -> None:
        say, step = self._console.say, max(history.checkpoints, default=history.step)
        if history.state == "finished":
            say(
                f"Finished {history.total_steps} steps. Checkpoints: {self._directory.checkpoints}",
                "bold green",
            )
        elif history.state == "stopped":
            say(f"Stopped, with {step} steps saved. The same command resumes.", "bold")
        if store.local_database(self._uri):
            program = (
                "shoal" if shutil.which("shoal") else f"{shlex.quote(sys.executable)} -m shoal"
            )
            say(f"To open MLflow:  {program} ui {shlex.quote(self._job.run_dir)}")
        else:
            say(f"The run is in MLflow at {store.without_credentials(self._uri)}")


@contextmanager
def _outcome(recorder: Recorder) -> Iterator[None]:
    """However the block ends, the journal says so."""
    try:
        yield
    except LeaseLost:
        raise
    except BaseException as error:
        detail = str(error) if isinstance(error, ShoalError | OSError) else repr(error)
        stopped = isinstance(error, KeyboardInterrupt)
        recorder.record(
            events.StateChanged("stopped") if stopped else events.StateChanged("failed", detail)
        )
        with suppress(OSError):
            recorder.flush()
        raise
    recorder.flush()


def _import_root(job: Job) -> str:
    """The entry of `sys.path` under which this process found the trainer."""
    module = find_trainer(job.trainer).__module__
    file = Path(sys.modules[module].__file__ or "")
    return str(file.parents[module.count(".") + (file.name == "__init__.py")])
