"""One launch of a job: check it, take the run directory, and coordinate until it ends."""

import shlex
import shutil
import sys
import time
from collections.abc import Callable
from contextlib import AbstractContextManager

from shoal.checkpoint import commits
from shoal.compilation import cache
from shoal.control.policy.messages import TookOver
from shoal.control.policy.rules import Rules
from shoal.control.policy.state import State
from shoal.control.ray.address import checked_address
from shoal.driver import resume
from shoal.driver.preflight import CheckedJob, check_job
from shoal.driver.rollback import check_is_another_run
from shoal.driver.stop_signals import StopSignals
from shoal.errors import JobError
from shoal.job.path_keys import is_temporary
from shoal.job.schema import Job
from shoal.planning.hardware import capacity
from shoal.pretrained.pins import Pins
from shoal.rundir.directory import RunDirectory
from shoal.rundir.lease import Lease, hold, latest_number, wait_until_free
from shoal.storage import paths
from shoal.storage.redaction import without_credentials
from shoal.tracking import events
from shoal.tracking.console import Console
from shoal.tracking.history import History
from shoal.tracking.journal import JournalWriter, read_journal
from shoal.tracking.mlflow.process import tracking
from shoal.tracking.mlflow.uri import local_database, tracking_uri
from shoal.tracking.recorder import Recorder

# Connects this process to Ray, and yields the environment variables that workers need there.
Connect = Callable[[Job], AbstractContextManager[dict[str, str]]]


class Launch:
    def __init__(
        self, job: Job, address: str | None, fresh: bool, connect: Connect | None = None
    ) -> None:
        self._job, self._fresh, self._connect = job, fresh, connect
        self._address = None if connect else checked_address(address)
        self._directory = RunDirectory(job.run_dir)
        self.run_dir = self._directory.root
        runs = [self._directory] * (not fresh)
        runs += [RunDirectory(job.start_from.run)] if job.start_from else []
        self._pins = Pins(*runs, recheck=True)
        self._uri = tracking_uri(job)
        self._console = Console()
        self.signals = StopSignals(self._console.say)

    def run(self) -> History:
        with self.signals, self._pins:
            history = self._launch()
        self._print_summary(history)
        return history

    def _launch(self) -> History:
        directory = self._directory
        self._check_storage()
        cache.limit_bytes()  # raises for a bad setting
        anew = self._fresh or not commits.committed_steps(directory.checkpoints)
        checked = check_job(self._job, anew=anew)
        rules, skipped_sizes = self._admit(checked)
        if self._fresh and self._job.start_from:
            resume.roll_back(checked)  # a refusal must come before the old run is moved
        number, history = self._wait_for_lease()
        start = resume.starting_point(checked, history, directory)

        self.signals.defer()
        directory.create()  # the first write: a launch that is refused changes nothing
        with hold(directory.lease, number) as lease:
            if start.adopted:
                commits.adopt(start.adopted, directory.checkpoints)
            earlier = _takeover_from_last_launch(history)
            journal = JournalWriter(directory.journal, lease.check)
            recorder = Recorder(journal, history, self._console)
            notices = map(events.Notice, [*self._pins.notices(), *start.notices, *skipped_sizes])
            recorder.record(start.launched(number, self._uri), *notices)
            recorder.flush()
            state = State(rules, start.checkpoints, len(history.incidents))
            with tracking(directory, number, self._uri, self._console) as catch_up, recorder:
                if state.committed_step < state.rules.total_steps:
                    self._coordinate(start.checked, state, earlier, lease, recorder, catch_up)
                else:
                    recorder.record(events.StateChanged("finished"))
        return history

    def _admit(self, checked: CheckedJob) -> tuple[Rules, list[str]]:
        """Returns the rules without the sizes that cannot hold the job, and a notice a stage."""
        if not capacity(self._job.cluster).device:
            return Rules.of(checked.job), []
        from shoal.driver.admission import sizes_too_small  # imports JAX

        too_small = sizes_too_small(checked)
        return Rules.of(checked.job, too_small), [
            f"stage {spec.name} does not fit on {' or '.join(map(str, sorted(sizes)))} slices, so "
            "it takes the largest other size that the cluster offers"
            for spec, sizes in zip(checked.specs, too_small, strict=True)
            if sizes
        ]

    def _check_storage(self) -> None:
        self._directory.check_usable()
        check_is_another_run(self._job)
        lasting = {"run_dir": self._directory.root, "tracking.uri": local_database(self._uri)}
        for key, place in lasting.items():
            if is_temporary(place):
                raise JobError(
                    f"{key} = {str(place)!r} is inside this Ray job's temporary working directory, "
                    f"and would vanish with it; set {key} to an absolute path on lasting storage"
                )

    def _wait_for_lease(self) -> tuple[int, History]:
        """Waits for the lease to be free. Returns this launch's number, and the run so far."""
        directory = self._directory

        def is_shutting_down() -> bool:
            history = History(read_journal(directory.journal))
            return history.has_ended(latest_number(directory.lease))

        number = wait_until_free(directory.lease, is_shutting_down)
        if self._fresh and directory.exists():
            self._console.say(f"The old run is now in {directory.move_aside()}")
            return 1, History()
        directory.check_format()
        return number, History(read_journal(directory.journal))

    def _coordinate(
        self,
        checked: CheckedJob,
        state: State,
        earlier: list[TookOver],
        lease: Lease,
        recorder: Recorder,
        once_ended: Callable[[], None],
    ) -> None:
        # Only now, since Ray takes a second to import.
        from shoal.control.coordinator import Coordinator
        from shoal.control.ray.cluster import connected
        from shoal.control.ray.host import WorkerSetup
        from shoal.control.ray.parallel_map import parallel_map
        from shoal.control.ray.pool import SlicePool

        job, directory = checked.job, self._directory
        directory.upgrade()
        checked.store_tokenizer_files()
        with self.signals.at_once():
            self._pins.store(directory, with_weights=not state.checkpoints)
        connection = self._connect(job) if self._connect else connected(job, self._address)
        with connection as variables:
            stop = self.signals.stop
            with self.signals.at_once():
                checked.prepare_data(parallel_map)
            setup = WorkerSetup(job, checked.import_root, variables, lease)
            with self._console, SlicePool(setup) as pool:
                Coordinator(job, checked.specs, lease, recorder, pool, stop).run(state, earlier)
                once_ended()  # MLflow catches up while the hosts and Ray shut down
        paths.remove_tree(directory.executables)

    def _print_summary(self, history: History) -> None:
        say, saved = self._console.say, max(history.checkpoints, default=0)
        if history.state == "finished":
            say(f"Finished {saved} steps. Checkpoints: {self._directory.checkpoints}", "bold green")
        elif history.state == "stopped":
            say(f"Stopped, with {saved} steps saved. The same command resumes.", "bold")
        if local_database(self._uri):
            program = ["shoal"] if shutil.which("shoal") else [sys.executable, "-m", "shoal"]
            say(f"To open MLflow:  {shlex.join([*program, 'ui', self._job.run_dir])}")
        else:
            say(f"The run is in MLflow at {without_credentials(self._uri)}")


def _takeover_from_last_launch(history: History) -> list[TookOver]:
    unfinished = next((incident for incident in history.incidents[-1:] if not incident.over), None)
    if history.state in events.ENDED or not (history.step or unfinished):
        return []
    return [TookOver(history.step, max(0.0, time.time() - history.latest_time), unfinished)]
