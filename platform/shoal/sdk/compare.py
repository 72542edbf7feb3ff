"""`compare`, which draws several runs together."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from shoal.errors import JobError
from shoal.job.overrides import dotted_values
from shoal.rundir.directory import RunDirectory
from shoal.sdk.runs import Run, write_page
from shoal.storage.paths import AnyPathLike
from shoal.storage.redaction import without_credentials
from shoal.tracking.events import Launched
from shoal.tracking.history import load_history
from shoal_dashboards.report.comparison import MAX_RUNS, ComparedRun, render_comparison

_STAGE_KEYS = (
    *("name", "steps", "trainable_parameters_mask", "optimizer", "objective", "data"),
    *("mesh", "memory", "cluster", "fingerprints"),
)
_PLACES = ("data.cache", "data.chat_date")  # filled in for each run, whatever the job says


def compare(runs: Iterable[Run | AnyPathLike], out: str | os.PathLike[str] | None = None) -> Path:
    """Writes the runs' curves and the settings that differ as one HTML file, and returns its path.

    The default is `comparison.html` in the current directory.
    """
    handles = [run if isinstance(run, Run) else Run(run) for run in runs]
    handles = list({str(run.run_dir): run for run in handles}.values())
    if not 0 < len(handles) <= MAX_RUNS:
        raise JobError(f"{len(handles)} runs were given; compare from 1 to {MAX_RUNS} at a time")
    page = render_comparison([_compared(run) for run in handles])
    return write_page(page, Path.cwd() if out is None else out, "comparison.html")


def _compared(run: Run) -> ComparedRun:
    status, launch = run.status(), load_history(RunDirectory(run.run_dir).journal).launch
    stages = launch.stages if launch else []
    given = _settings(launch) if launch else ()
    settings = {key: without_credentials(str(value)) for key, value in given}
    return ComparedRun(str(run.run_dir), status, run.metrics(), stages, settings)


def _settings(launch: Launched) -> Iterator[tuple[str, Any]]:
    """Yields each setting that the run trains with, by its dotted key."""
    job = launch.job
    shared = {key: job.get(key) for key in ("trainer", "seed", "start_from", "skip_batches")}
    yield from dotted_values(shared | {"model": launch.model, "code": launch.code})
    yield from dotted_values({k: v for k, v in job["cluster"].items() if k != "slices"}, "cluster.")
    for index, stage in enumerate(launch.stages):
        own = dotted_values({key: stage[key] for key in _STAGE_KEYS})
        yield from ((f"stages.{index}.{key}", value) for key, value in own if key not in _PLACES)
