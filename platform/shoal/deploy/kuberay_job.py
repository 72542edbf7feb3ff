"""The entry point of a `RayJob`, which decides whether KubeRay tries again.

KubeRay starts a new cluster for every Ray job that fails, whatever its exit code, but for none that
is stopped. So a run that a new cluster would not help stops its own Ray job.
"""

import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial

from shoal.control.ray import internals
from shoal.control.ray.cluster import connected
from shoal.driver.launch import Launch
from shoal.errors import EXIT_STOPPED, ShoalError, StoppedUnrecorded, StorageError
from shoal.job.schema import Job
from shoal.rundir.directory import RunDirectory
from shoal.sdk.jobs_api import request, submitting
from shoal.sdk.runs import finish
from shoal.storage.bucket import OUTAGE_S
from shoal.storage.retries import with_retries

_SIGTERM_S = 60


def run_as_ray_job(load: Callable[[], Job]) -> int:
    """Returns the exit code, unless Ray ends this process first."""
    try:
        job = load()
        _wait_for_bucket(job)
        with connected(job, os.environ.get("RAY_ADDRESS")):
            launch = Launch(job, None, fresh=False)
            if finish(launch).status()["state"] == "finished":
                return 0
            if launch.signals.stop.is_set() or internals.is_draining_here():
                return EXIT_STOPPED
        code = EXIT_STOPPED  # by `shoal stop`
    except StoppedUnrecorded:
        raise
    except ShoalError as error:
        print(f"error: {error}", file=sys.stderr)
        code = error.exit_code
    if job_id := internals.submission_id():
        print("Stopping the Ray job, so that KubeRay does not start it again.", flush=True)
        with submitting(None) as client:
            request(client.stop_job, job_id)
        time.sleep(_SIGTERM_S)  # had it exited first, the job would count as failed
    return code


def _wait_for_bucket(job: Job) -> None:
    """Waits out an outage that would refuse the launch, since nobody is there to launch again."""
    say_once = cache(partial(print, flush=True))
    with suppress(OSError):  # the launch reports it
        with_retries(
            RunDirectory(job.run_dir).exists,
            _is_outage,
            OUTAGE_S,
            lambda error: say_once(f"Waiting for the bucket to answer: {error}"),
        )


def _is_outage(error: BaseException) -> bool:
    """Credentials that are missing or refused will not get better."""
    is_refusal = isinstance(error, PermissionError) or "credentials" in str(error).lower()
    return isinstance(error, StorageError) and not is_refusal
