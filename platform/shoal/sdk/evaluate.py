"""`shoal eval`: the loss of a saved model, computed here or on one node of a Ray cluster."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from shoal.errors import JobError
from shoal.inference.request import SAMPLING_KEYS, as_job, in_command_terms, job_keys
from shoal.job.data import Data
from shoal.job.loading import Overrides
from shoal.job.overrides import merged
from shoal.storage.paths import AnyPathLike

# One set, several, or several by name. A set is any value that `data.train` takes.
DataSets = str | os.PathLike[str] | Sequence[Any] | Mapping[str, Any]

_ACCEPTED = (
    "model",
    "mesh",
    *(f"data.{key}" for key in Data.model_fields if key not in SAMPLING_KEYS),
    *("cluster.accelerator", "cluster.devices_per_host", "seed", "trainer"),
)


def evaluate(
    model: AnyPathLike,
    data: DataSets,
    overrides: Overrides | None = None,
    *,
    address: str | None = None,
) -> dict[str, Any]:
    """Returns the loss over all of each data set, as `shoal eval --json` prints it.

    `model` is a run, one of its checkpoints, a Hugging Face folder or a hub id.
    """
    named = _by_name(data)
    keys, sets = job_keys(model, overrides, _ACCEPTED), {}
    for name, given in named.items():
        with in_command_terms():
            job = as_job(merged(keys, {"data": {"train": given}}))
        sets[name] = job.data.model_dump(mode="json")["train"]
    if address:
        from shoal.sdk.remote_evaluation import evaluate_on

        return evaluate_on(address, keys, sets)
    from shoal.inference import evaluation

    return evaluation.evaluate(keys, sets)


def _by_name(data: DataSets) -> dict[str, Any]:
    if isinstance(data, Mapping):
        named = {str(name): given for name, given in data.items()}
    else:
        listed = [data] if isinstance(data, str | Path | os.PathLike) else data
        named = {str(given): given for given in listed}
    if not named:
        raise JobError("DATA is missing: name a file, a folder or a glob to score the model on")
    return named
