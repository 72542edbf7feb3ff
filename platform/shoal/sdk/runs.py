"""`run`, which trains a job, and `Run`, the handle on a run directory."""

import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from shoal.errors import JobError, RunFailed
from shoal.job.loading import JobOrPath, Overrides, as_job
from shoal.rundir import lease, preparation, requests
from shoal.rundir.directory import RunDirectory
from shoal.rundir.logs import WorkerLogs
from shoal.storage.paths import AnyPathLike
from shoal.tracking import events
from shoal.tracking.history import History, load_history, metric_rows
from shoal.tracking.journal import read_journal

if TYPE_CHECKING:
    from shoal.driver.launch import Launch
    from shoal.inference.text import Prompt
    from shoal.sdk.evaluate import DataSets

_POLL_S, _BUCKET_POLL_S = 0.2, 10.0


def run(
    job: JobOrPath, *, address: str | None = None, fresh: bool = False, debug: bool = False
) -> "Run":
    """Starts or resumes a job, and returns when it has finished or been stopped.

    Raises `JobError` for bad input and `RunFailed` for a run that fails. After Ctrl-C it saves,
    and then raises `KeyboardInterrupt`. With `debug` it trains in this process, without Ray, and
    an error in the user's code is raised as it is.
    """
    from shoal.driver.launch import Launch

    return finish(Launch(as_job(job), address, fresh, debug=debug))


def finish(launch: "Launch") -> "Run":
    """Runs a launch to its end, and raises if the run failed or was interrupted."""
    history = launch.run()
    if launch.signals.interrupted and history.state == "stopped":
        raise KeyboardInterrupt
    handle = Run(launch.run_dir)
    if history.state == "failed":
        raise handle._failure(history.detail)
    return handle


class Run:
    """A handle on a live or ended run, given its directory."""

    def __init__(self, run_dir: AnyPathLike) -> None:
        self._directory = RunDirectory(run_dir)
        self.run_dir = self._directory.root

    def __repr__(self) -> str:
        return f"shoal.Run({str(self.run_dir)!r})"

    def status(self) -> dict[str, Any]:
        """Returns the run's status, as `shoal status --json` prints it."""
        # Read the lease first: a coordinator writes its last events before it releases it.
        live, history = self._is_live(), self._history()
        status = history.status()
        if not history.launch or history.launch.launch != self._launch_number():
            early = preparation.read(self._directory.preparation)
            early = early if early and early.launch == self._launch_number() else None
            if live:
                detail = early.detail if early else ""
                return status | {"state": "starting", "detail": detail, "hosts": []}
            if early and early.state == "failed":
                return status | {"state": "failed", "detail": early.detail}
            if early:
                detail = "it ended while it was preparing data"
                return status | {"state": "stopped", "detail": detail, "hosts": []}
        began = history.launch or self._launch_number()
        if began and not live and history.state not in events.ENDED and not self._is_live():
            detail = "its coordinator died; the same command resumes from the last checkpoint"
            return status | {"state": "stopped", "detail": detail, "hosts": []}
        return status

    def metrics(self) -> list[dict[str, Any]]:
        """Returns one dict of metrics for each step, in order."""
        self._check_exists()
        return metric_rows(read_journal(self._directory.journal))

    def worker_logs(self, rank: int | None = None, *, follow: bool = False) -> Iterator[str]:
        """Yields the lines that the workers have printed. `follow` goes on until the run ends."""
        self._check_exists()
        logs = WorkerLogs(self._directory, rank)
        while follow and self._is_live():
            yield from logs.new_lines(is_live=True)
            time.sleep(_BUCKET_POLL_S if self._directory.in_bucket else _POLL_S)
        if not (ranks := logs.ranks):
            raise JobError(
                f"{self.run_dir} has no workers' logs: no worker has started, or the run used "
                "--debug, which prints to its terminal"
            )
        if rank is not None and rank not in ranks:
            raise JobError(f"rank {rank}: the run's ranks go from 0 to {max(0, *ranks)}")
        yield from logs.new_lines()

    def stop(self) -> dict[str, Any]:
        """Stops the run gracefully, with a checkpoint, and returns its status once it has ended."""
        number = self._launch_number()
        if self._is_live():
            requests.send(self._directory.requests, number, {"stop": True})
        self._until(lambda: not lease.is_held(self._directory.lease, number), None)
        return self.status()

    def resize(self, slices: int) -> None:
        """Asks the run to save and continue on this many slices, within its stage's limits."""
        history = self._history()
        if not (history.launch and self._is_live()) or history.state in events.ENDED:
            raise JobError(f"{self.run_dir} is not running; resume it with cluster.slices={slices}")
        started = [spec for spec in history.launch.stages if spec["first_step"] <= history.step + 1]
        size = started[-1]["cluster"]["slices"]
        if not size["min"] <= slices <= size["max"]:
            raise JobError(
                f"{slices} slices: this stage has cluster.slices from {size['min']} to "
                f"{size['max']}; stay within that, or stop and resume with other limits"
            )
        requests.send(self._directory.requests, self._launch_number(), {"resize": slices})

    def uncordon(self, node: str | None = None) -> list[dict[str, str]]:
        """Lets the run use a cordoned node again, or all of them, and returns those nodes.

        `node` is an address or the start of a Ray node id. A run that is not live does so when it
        resumes.
        """
        cordoned = self._history().cordoned
        named = [
            n for n in cordoned if node in (None, n["node"]) or n["node_id"].startswith(str(node))
        ]
        if not named:
            listed = ", ".join(f"{each['node']} ({each['node_id'][:8]})" for each in cordoned)
            problem = (
                f"has not cordoned {node!r}, only {listed}" if listed else "has cordoned no node"
            )
            raise JobError(f"{self.run_dir} {problem}")
        launch = self._launch_number() + (not self._is_live())
        for each in named:
            requests.send(self._directory.requests, launch, {"uncordon": each["node_id"]})
        return named

    def wait(self, timeout: float | None = None) -> dict[str, Any]:
        """Returns the status once the run has finished or stopped; raises if it has failed."""
        self._until(lambda: not self._is_live(), timeout)
        status = self.status()
        if status["state"] == "failed":
            raise self._failure(status["detail"])
        return status

    def evaluate(
        self, data: "DataSets", overrides: Overrides | None = None, *, address: str | None = None
    ) -> dict[str, Any]:
        """Returns the newest weights' loss over all of each data set, as `shoal.evaluate` does."""
        from shoal.sdk.evaluate import evaluate

        self._check_exists()
        return evaluate(self.run_dir, data, overrides, address=address)

    def generate(
        self, prompt: "Prompt", overrides: Overrides | None = None, **options: Any
    ) -> dict[str, Any]:
        """Returns what the newest weights write after the prompt, as `shoal.generate` does."""
        from shoal.sdk.generate import generate

        self._check_exists()
        return generate(self.run_dir, prompt, overrides, **options)

    def export(
        self, out: str | os.PathLike[str], dtype: str | None = None, *, adapter: bool = False
    ) -> Path:
        """Writes the newest weights to a new folder, by default in their stored dtype.

        LoRA's adapters are merged into them, or with `adapter` written alone, in PEFT's format.
        """
        from shoal.sdk.export import export

        export(self.run_dir, folder := Path(out).expanduser(), dtype, adapter)
        return folder

    def report(self, out: str | os.PathLike[str] | None = None) -> Path:
        """Writes the HTML report, and returns its path.

        The default is `report.html` in the run directory, or in the current one for a bucket.
        """
        from shoal.tracking.report import report_data
        from shoal_dashboards.report.page import render

        page = render(report_data(read_journal(self._directory.journal), self.status()))
        folder = self.run_dir if isinstance(self.run_dir, Path) else Path.cwd()
        return write_page(page, folder if out is None else out, "report.html")

    @property
    def tracking_uri(self) -> str | None:
        """The MLflow store of the latest launch, without credentials."""
        launch = self._history().launch
        return launch.job["tracking"]["uri"] if launch else None

    def _failure(self, detail: str) -> RunFailed:
        return RunFailed(
            f"{detail}\nThe workers' logs are in {self.run_dir / 'logs'}; `shoal logs` prints them"
        )

    def _history(self) -> History:
        self._check_exists()
        return load_history(self._directory.journal)

    def _check_exists(self) -> None:
        if not self._directory.exists():
            raise JobError(f"{self.run_dir} holds no Shoal run; give the job's run_dir")
        self._directory.check_format()

    def _launch_number(self) -> int:
        return lease.latest_number(self._directory.lease)

    def _is_live(self) -> bool:
        return lease.is_held(self._directory.lease, self._launch_number())

    def _until(self, condition: Callable[[], bool], timeout: float | None) -> None:
        started = time.monotonic()
        while not condition():
            if timeout is not None and time.monotonic() - started > timeout:
                raise TimeoutError(f"{self.run_dir} is still running after {timeout:g} s")
            time.sleep(_POLL_S)


def write_page(page: str, out: str | os.PathLike[str], usual_name: str) -> Path:
    """`out` is a file, or the folder to put one in."""
    path = Path(out).expanduser()
    path = path / usual_name if path.is_dir() else path
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(page, "utf-8", "replace")
    return path
