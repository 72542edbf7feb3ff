"""Runs a job on a cluster through the Ray Jobs API."""

import base64
import logging
import os
import shlex
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from shoal.errors import JobError, MissingInput, RunFailed
from shoal.job.loading import load_job
from shoal.job.schema import Job
from shoal.preflight import check_job
from shoal.rundir import records
from shoal.sdk import JobOrPath, Run
from shoal.tracking.history import History
from shoal.tracking.store import without_credentials

JOB_VARIABLE = "SHOAL_SUBMITTED_JOB"
_EXIT_STOPPED = 75
_SAVE_S = 600  # Ray's own allowance between SIGTERM and SIGKILL is 3 s


def submit(
    job: JobOrPath,
    address: str | None = None,
    *,
    fresh: bool = False,
    working_dir: str | os.PathLike[str] | None = None,
) -> "SubmittedRun":
    """Starts or resumes a job on the cluster whose dashboard is at `address`, and returns at once.

    The cluster must see the job's paths as they are here. `working_dir` ships a folder of code.
    """
    job = job if isinstance(job, Job) else load_job(job)
    with suppress(MissingInput):  # the cluster may have it, and checks again
        check_job(job)
    return SubmittedRun(job, address, fresh, working_dir)


def submitted_job() -> Job:
    """On the cluster: the job that `submit` sent."""
    return Job.model_validate_json(zlib.decompress(base64.b64decode(os.environ[JOB_VARIABLE])))


class SubmittedRun(Run):
    """Where this machine cannot see the run directory, Ray's view of the job stands in for it."""

    def __init__(
        self, job: Job, address: str | None, fresh: bool, working_dir: str | os.PathLike[str] | None
    ) -> None:
        from ray.job_submission import JobSubmissionClient

        super().__init__(job.run_dir)
        self._address = address
        self._leases_before = self._leases()
        packed = base64.b64encode(zlib.compress(job.model_dump_json().encode())).decode()
        variables = {JOB_VARIABLE: packed, "RAY_JOB_STOP_WAIT_TIME_S": str(_SAVE_S)}
        if uri := os.environ.get("MLFLOW_TRACKING_URI"):
            variables["MLFLOW_TRACKING_URI"] = uri
        shipped = {"working_dir": os.fspath(working_dir)} if working_dir else {}
        logging.getLogger("ray.dashboard").setLevel(logging.WARNING)
        with self._reaching_ray():
            self._client = JobSubmissionClient(address)
            self.job_id = self._client.submit_job(
                entrypoint=_entrypoint(fresh),
                runtime_env={"env_vars": variables} | shipped,
                metadata={"shoal.name": job.name, "shoal.run_dir": job.run_dir},
            )

    def logs(self) -> str:
        """The coordinator's console output so far."""
        with self._reaching_ray():
            return self._client.get_job_logs(self.job_id)

    @property
    def ended(self) -> bool:
        return self._info().status.is_terminal()

    def status(self) -> dict[str, Any]:
        info = self._info()
        if self._has_launched():
            return super().status()
        outcomes = {"PENDING": "starting", "SUCCEEDED": "finished", "STOPPED": "stopped"}
        state = outcomes.get(info.status, "failed" if info.status.is_terminal() else "starting")
        if info.driver_exit_code == _EXIT_STOPPED:
            state = "stopped"
        return History().status() | {"state": state, "detail": info.message or ""}

    def metrics(self) -> list[dict[str, Any]]:
        return super().metrics() if self._directory.exists() or self.ended else []

    def stop(self) -> dict[str, Any]:
        if self._has_launched():
            super().stop()
        elif not self.ended:
            with self._reaching_ray():
                self._client.stop_job(self.job_id)
        self._until(lambda: self.ended, None)
        return self.status()

    def wait(self, timeout: float | None = None) -> dict[str, Any]:
        self._until(lambda: self.ended, timeout)
        status, info = self.status(), self._info()
        if info.driver_exit_code == JobError.exit_code:
            raise JobError(self.logs().rpartition("error: ")[2].strip())
        if status["state"] == "failed":
            raise self._failure(status["detail"])
        if info.status == "FAILED" and info.driver_exit_code != _EXIT_STOPPED:
            raise RunFailed(f"Ray job {self.job_id} ended abruptly: {info.message}")
        return status

    def _info(self) -> Any:
        with self._reaching_ray():
            return self._client.get_job_info(self.job_id)

    def _has_launched(self) -> bool:
        """Until then, the run directory tells of an earlier launch."""
        return self._directory.exists() and bool(self._leases() - self._leases_before)

    def _leases(self) -> set[tuple[str, Any, Any]]:
        holders = {path.name: records.read(path) for path in records.entries(self._directory.lease)}
        return {(name, h["pid"], h["born"]) for name, h in holders.items() if h}

    @contextmanager
    def _reaching_ray(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Ray's client raises many kinds, some of them bare
            reason = str(error).strip().partition("\n")[0]
            raise JobError(
                without_credentials(f"address = {self._address!r}: {reason}\n")
                + "Give the address of Ray's dashboard, such as http://head:8265, and its token"
            ) from None


def _entrypoint(fresh: bool) -> str:
    """The cluster's `shoal`; or, if that is not on its PATH, the Python that runs here."""
    arguments = "run-submitted --fresh" if fresh else "run-submitted"
    return (
        f"if command -v shoal >/dev/null; then exec shoal {arguments}; "
        f"else exec {shlex.quote(sys.executable)} -m shoal {arguments}; fi"
    )
