"""Rollback with `start_from`: a new run that begins at a checkpoint of another."""

import os
import re
from dataclasses import dataclass

from shoal.checkpoint import commits
from shoal.errors import JobError, MissingInput
from shoal.job.schema import Job
from shoal.rundir.directory import RunDirectory
from shoal.storage.paths import AnyPath, as_path
from shoal.tracking.events import Launched
from shoal.tracking.history import load_history


@dataclass(frozen=True)
class Origin:
    launch: Launched  # the other run's latest
    step: int
    checkpoint: AnyPath


def find_origin(job: Job) -> Origin:
    assert job.start_from
    other, step = RunDirectory(job.start_from.run), job.start_from.step
    about = f"start_from.run = {job.start_from.run!r}"
    other.check_format()
    if not (launch := load_history(other.journal).launch):
        raise MissingInput(f"{about}: it holds no Shoal run; give the other job's run_dir")
    if not (kept := commits.committed_steps(other.checkpoints)):
        raise JobError(f"{about}: it has no checkpoint yet; wait for one")
    step = step or kept[-1]
    choose = f"it has the steps {', '.join(map(str, kept))}; choose among those"
    if step not in kept:
        raise JobError(f"start_from.step = {step}: that run has not kept it; {choose}")
    folder = other.checkpoints / str(step)
    if damage := commits.screen(folder):
        raise JobError(f"start_from.step = {step}: it is damaged ({damage}); {choose}")
    return Origin(launch, step, folder)


def check_is_another_run(job: Job) -> None:
    origins = {
        "start_from.run": job.start_from and job.start_from.run,
        "model.pretrained": job.model.get("pretrained"),
    }
    for key, origin in origins.items():
        run = isinstance(origin, str) and re.sub(r"/checkpoints/\d+$", "", origin)
        if run and os.path.realpath(str(as_path(run))) == os.path.realpath(job.run_dir):
            raise JobError(
                f"{key} = {origin!r} is this job's own run_dir; "
                "give the new run another run_dir, so that the old one stays as it is"
            )
