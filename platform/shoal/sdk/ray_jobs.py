"""Runs a job on a cluster through the Ray Jobs API."""

import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

from shoal.driver.preflight import check_job
from shoal.errors import EXIT_STOPPED, JobError, MissingInput, RunFailed
from shoal.job.loading import JobOrPath, as_job
from shoal.job.schema import Job
from shoal.sdk.jobs_api import entrypoint, packed, request, submitting, unpacked
from shoal.sdk.runs import Run
from shoal.storage import json_files, paths
from shoal.storage.redaction import without_credentials
from shoal.tracking.history import History

JOB_VARIABLE = "SHOAL_SUBMITTED_JOB"
_INSTALLED = ("site-packages", "dist-packages")
_SAVE_S = 600  # Ray's own allowance between SIGTERM and SIGKILL is 3 s


def submit(
    job: JobOrPath,
    address: str | None = None,
    *,
    fresh: bool = False,
    working_dir: str | os.PathLike[str] | None = None,
) -> "SubmittedRun":
    """Starts or resumes a job on the cluster whose dashboard is at `address`, and returns at once.

    The cluster must see the job's paths as they are here. The module or package of a trainer or
    an optimizer goes along, or else all of `working_dir`.
    """
    job = as_job(job)
    with suppress(MissingInput):  # the cluster may have it, and checks again
        check_job(job, with_weights=False, defer=True)
    with nullcontext(working_dir) if working_dir else _users_code(job) as folder:
        return SubmittedRun(job, address, fresh, folder)


def submitted_job() -> Job:
    """Returns the job that `submit` sent. It is called on the cluster."""
    return Job.model_validate(unpacked(os.environ[JOB_VARIABLE]))


class SubmittedRun(Run):
    """A run started by `submit`. If its directory is not visible here, Ray's job status is used."""

    def __init__(
        self, job: Job, address: str | None, fresh: bool, working_dir: str | os.PathLike[str] | None
    ) -> None:
        super().__init__(job.run_dir)
        self._leases_before = self._leases()
        sent = packed(job.model_dump(mode="json"))
        variables = {JOB_VARIABLE: sent, "RAY_JOB_STOP_WAIT_TIME_S": str(_SAVE_S)}
        if uri := job.tracking.uri or os.environ.get("MLFLOW_TRACKING_URI"):
            if (shown := without_credentials(uri)) != uri:
                raise JobError(
                    f"the address of MLflow at {shown} holds a password, which Ray would keep with "
                    "the job; remove it here, and set MLFLOW_TRACKING_URI on the cluster"
                )
            variables["MLFLOW_TRACKING_URI"] = uri
        shipped = {"working_dir": os.fspath(working_dir)} if working_dir else {}
        with submitting(address) as self._client:
            self.job_id = self._client.submit_job(
                entrypoint=entrypoint("run-submitted --fresh" if fresh else "run-submitted"),
                runtime_env={"env_vars": variables} | shipped,
                metadata={"shoal.name": job.name, "shoal.run_dir": job.run_dir},
            )

    def logs(self) -> str:
        """Returns the coordinator's console output so far."""
        return self._request(self._client.get_job_logs)

    @property
    def ended(self) -> bool:
        return self._info().status.is_terminal()

    def status(self) -> dict[str, Any]:
        info = self._info()
        if self._has_launched():
            return super().status()
        outcomes = {"PENDING": "starting", "SUCCEEDED": "finished", "STOPPED": "stopped"}
        state = outcomes.get(info.status, "failed" if info.status.is_terminal() else "starting")
        if info.driver_exit_code == EXIT_STOPPED:
            state = "stopped"
        return History().status() | {"state": state, "detail": info.message or ""}

    def metrics(self) -> list[dict[str, Any]]:
        return super().metrics() if self._leases() or self.ended else []

    def stop(self) -> dict[str, Any]:
        if self._has_launched():
            super().stop()
        elif not self.ended:
            self._request(self._client.stop_job)
        self._until(lambda: self.ended, None)
        return self.status()

    def wait(self, timeout: float | None = None) -> dict[str, Any]:
        self._until(lambda: self.ended, timeout)
        status, info = self.status(), self._info()
        if info.driver_exit_code == JobError.exit_code:
            raise JobError(self.logs().rpartition("error: ")[2].strip())
        if status["state"] == "failed":
            raise self._failure(status["detail"])
        if info.status == "FAILED" and info.driver_exit_code != EXIT_STOPPED:
            raise RunFailed(f"Ray job {self.job_id} ended abruptly: {info.message}")
        return status

    def _info(self) -> Any:
        return self._request(self._client.get_job_info)

    def _has_launched(self) -> bool:
        """Returns whether this job has the lease. Until then, the journal is out of date."""
        return bool(self._leases() - self._leases_before)

    def _leases(self) -> set[tuple[str, Any, Any]]:
        try:
            holders = {p.name: json_files.read(p) for p in paths.entries(self._directory.lease)}
        except OSError:  # only the cluster has access
            return set()
        return {(name, h["pid"], h["born"]) for name, h in holders.items() if isinstance(h, dict)}

    def _request(self, call: Callable[[str], Any]) -> Any:
        return request(call, self.job_id)


@contextmanager
def _users_code(job: Job) -> Iterator[str | None]:
    """Yields a folder with the user's modules and their imported siblings, or else None."""
    tops = {name: _path_of(module) for name, module in [*sys.modules.items()] if "." not in name}
    named = (tops.get(name.partition(":")[0].partition(".")[0]) for name in job.user_code)
    folders = {path.parent for path in named if path and path.parent.name not in _INSTALLED}
    if not folders:
        yield None
        return
    with tempfile.TemporaryDirectory() as folder:
        for path in {path for path in tops.values() if path and path.parent in folders}:
            (shutil.copytree if path.is_dir() else shutil.copy)(path, Path(folder, path.name))
        yield folder


def _path_of(module: object) -> Path | None:
    spec = getattr(module, "__spec__", None)
    found = spec and next(iter(spec.submodule_search_locations or ()), spec.origin)
    return Path(found) if found and Path(found).is_absolute() else None
