"""Defaults that a run keeps for life, so that neither the day nor a new Shoal changes its steps."""

from contextlib import suppress
from datetime import date
from typing import Any

from shoal.checkpoint import commits
from shoal.job.data import TOKENIZATION_VERSION, Data
from shoal.job.optimizer import Optimizer
from shoal.job.schema import Job
from shoal.rundir import preparation
from shoal.rundir.directory import RunDirectory
from shoal.tracking.events import Launched
from shoal.tracking.history import load_history

_NUMERICS = {"rounding": "stochastic", "reduce_dtype": "float32", "norms_by": "name"}
_NUMERICS_OF_RELEASE_0_1 = {"rounding": "nearest", "reduce_dtype": "bfloat16", "norms_by": "shape"}


def continued_launch(job: Job, anew: bool) -> Launched | None:
    """Returns the latest launch of the run that the job resumes, or that it rolls back."""
    own = [] if anew else [job.run_dir]
    origin = [job.start_from.run] if job.start_from else []
    for directory in map(RunDirectory, own + origin):
        with suppress(OSError):  # for a submitted job, perhaps only the cluster has access
            if commits.committed_steps(directory.checkpoints):
                return load_history(directory.journal).launch
    return None


def pinned_data(job: Job, before: Launched | None) -> list[Data]:
    """Returns each stage's `data`, with the settings that the job leaves to the run filled in."""
    directory, pinned = RunDirectory(job.run_dir), []
    begun = preparation.read(directory.preparation)
    today = date.fromisoformat(begun.chat_date) if begun else date.today()
    for index, stage in enumerate(job.stages):
        version, day = TOKENIZATION_VERSION, today
        if before:
            was = _stored_stage(before, index)["data"]
            version = was.get("tokenization_version") or 1  # Shoal 0.1 stored neither
            day = date.fromisoformat(was.get("chat_date") or today.isoformat())
        settings = {
            "cache": stage.data.cache or str(directory.token_cache),
            "tokenization_version": stage.data.tokenization_version or version,
            "chat_date": stage.data.chat_date or day,
        }
        pinned.append(stage.data.model_copy(update=settings))
    return pinned


def pinned_optimizer(optimizer: Optimizer, index: int, before: Launched | None) -> Optimizer:
    """Returns a stage's `optimizer`, filled in likewise."""
    was = _stored_stage(before, index)["optimizer"] if before else _NUMERICS
    settings = {
        key: getattr(optimizer, key) or was.get(key) or unstored
        for key, unstored in _NUMERICS_OF_RELEASE_0_1.items()
    }
    return optimizer.model_copy(update=settings)


def with_earlier_defaults(job: Job, trainer: type, before: Launched | None) -> Job:
    """Fills in each of the trainer's `earlier_defaults` that the run has had so far."""
    if not (before and hasattr(trainer, "earlier_defaults")):
        return job

    def kept(block: str, had: dict[str, Any]) -> dict[str, Any]:
        earlier = earlier_defaults(trainer, block)
        return {key: value for key, value in earlier.items() if had.get(key, value) == value}

    stages = [
        stage.model_copy(
            update={"objective": kept("objective", had["objective"]) | stage.objective}
        )
        for stage, had in zip(job.stages, before.stages, strict=False)
    ]
    model = kept("model", before.model) | job.model
    return job.model_copy(update={"model": model, "stages": stages + job.stages[len(stages) :]})


def earlier_defaults(trainer: type, block: str) -> dict[str, Any]:
    """Returns those of the `model` or the `objective` block, by their keys within it."""
    items = getattr(trainer, "earlier_defaults", {}).items()
    return {key.partition(".")[2]: value for key, value in items if key.startswith(f"{block}.")}


def _stored_stage(launch: Launched, index: int) -> dict[str, Any]:
    """A stage that has been added since follows the last one."""
    return launch.stages[min(index, len(launch.stages) - 1)]
