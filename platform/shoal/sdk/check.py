"""Checks, with real runs, that a trainer trains the same after a resume and after a resize."""

import math
import tempfile
from pathlib import Path
from typing import Any

from shoal.errors import RunFailed
from shoal.job.loading import JobOrPath, as_job
from shoal.job.overrides import merged
from shoal.job.schema import Job
from shoal.sdk.runs import run

_ROUNDING = 1e-4
_CAUSES = {
    "resume": "Examples must follow from their indices alone, and all state must be in the model "
    "or in the stage's state (its carry)",
    "resize": "An example's loss must not depend on other examples or on the mesh, and padding "
    "examples must count for nothing",
}


def check_trainer(job: JobOrPath, *, address: str | None = None) -> str:
    """Returns a summary of what was compared, or raises `RunFailed` at the first difference.

    Each stage is cut to four steps, in a temporary folder beside the job's `run_dir`. A run on two
    slices is repeated from its second step, on two slices and on one.
    """
    job = as_job(job)
    beside = Path(job.run_dir).parent if Path(job.run_dir).is_absolute() else Path.cwd()
    beside.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="shoal-check-", dir=beside) as folder:
        origin = {"run": Path(folder, "whole"), "step": 2}

        def rows(name: str, slices: int, start_from: Any) -> list[dict[str, Any]]:
            shortened = _shortened(job, Path(folder, name), slices, start_from)
            return run(shortened, address=address).metrics()

        expected = rows("whole", 2, None)[2:]
        exact = job.cluster.accelerator == "cpu"
        _compare("resume", expected, rows("resumed", 2, origin), 0 if exact else _ROUNDING)
        _compare("resize", expected[:1], rows("resized", 1, origin), _ROUNDING)
    return (
        f"{job.trainer} passes: {len(expected)} steps after a resume are "
        f"{'bit-identical' if exact else 'equal'}, and the first after a resize agrees to rounding."
    )


def _shortened(job: Job, run_dir: Path, slices: int, start_from: Any) -> Job:
    size = {"cluster": {"slices": slices}}
    length = {"steps": 4, "epochs": None, "tokens": None}
    stage = size | length | {"optimizer": {"warmup_steps": 0, "decay_steps": None}}
    return Job(
        **dict(job)
        | {
            "run_dir": run_dir,
            "stages": [merged(own.model_dump(), stage) for own in job.stages],
            "checkpoint": {"keep_every": 2},
            "tracking": {"uri": f"sqlite:///{run_dir.with_name('mlflow.db')}"},
            "start_from": start_from,
            "skip_batches": None,
        }
    )


def _compare(
    event: str, expected: list[dict[str, Any]], found: list[dict[str, Any]], tolerance: float
) -> None:
    for was, now in zip(expected, found, strict=False):
        for key in sorted(was.keys() & {"loss", "grad_norm"}, reverse=True):
            if not math.isclose(was[key], now[key], rel_tol=tolerance):
                raise RunFailed(
                    f"after a {event}, {key} at step {was['step']} is {now[key]!r}, where the "
                    f"undisturbed run has {was[key]!r}. {_CAUSES[event]}"
                )
