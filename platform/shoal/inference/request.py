"""Turns a MODEL argument and its overrides into the keys of a job. It imports no JAX."""

import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from shoal.checkpoint import commits
from shoal.checkpoint.reader import StoredRun
from shoal.data import tokenizers
from shoal.data.tokenizer_config import TEMPLATE
from shoal.errors import JobError, ShoalError
from shoal.job.loading import Overrides, override_pairs
from shoal.job.overrides import merged, with_value
from shoal.job.path_keys import anchored
from shoal.job.schema import Job
from shoal.storage import paths
from shoal.storage.bucket import SCHEMES
from shoal.storage.paths import AnyPathLike

Keys = dict[str, Any]  # a job file's content, with absolute paths

# The keys under `data` that choose and order examples. The others say how text becomes tokens.
SAMPLING_KEYS = frozenset(
    {"train", "eval", "eval_every_steps", "eval_batches", "limit", "shuffle", "microbatch_size"}
)


def job_keys(model: AnyPathLike, overrides: Overrides | None, accepted: Collection[str]) -> Keys:
    """`accepted` names the dotted keys and the blocks that `overrides` may set."""
    name = anchored(str(model), Path.cwd(), "model.pretrained")
    is_path = Path(name).is_absolute() or name.startswith(SCHEMES)
    if not name:
        raise JobError("MODEL is empty; give a run, a Hugging Face folder or a hub id")
    run = StoredRun.at("MODEL", paths.as_path(name)) if is_path else None
    keys = _keys_of_run(run) if run else {"model": {"pretrained": name}}
    given: Keys = {}
    for key, value in override_pairs(overrides):
        given = with_value(given, key, anchored(value, Path.cwd(), key))
    keys = merged(keys, given)
    as_job(keys)  # a mistyped key gets its suggestion first
    _check_accepted(given, accepted)
    return keys


def as_job(keys: Keys) -> Job:
    """Returns a job with one stage, which trains nothing."""
    stage = {"name": "inference", "steps": 1, "optimizer": {"lr": 0}}
    return Job(**keys | {"name": "inference", "stages": [stage]})


@contextmanager
def in_command_terms() -> Iterator[None]:
    """Makes errors name the command's arguments, instead of the job keys that stand for them."""
    try:
        yield
    except ShoalError as error:
        raise type(error)(command_terms(str(error))) from error.__cause__


def command_terms(message: str) -> str:
    return message.replace("model.pretrained", "MODEL").replace("data.train", "DATA")


def _keys_of_run(run: StoredRun) -> Keys:
    """A run is read at its newest sound checkpoint, with the settings of that step's stage."""
    stored, launch = run.model(commits.find_damage), run.launch
    for notice in stored.skipped:
        warnings.warn(notice, stacklevel=2)
    stage = [spec for spec in launch.stages if spec["first_step"] <= stored.step][-1]
    left_out = SAMPLING_KEYS | {"batch_size", "cache"}
    data = {key: value for key, value in stage["data"].items() if key not in left_out}
    # The run has a copy of its tokenizer and template, and the originals may be gone.
    kept = paths.files_under(run.directory.companions)
    if tokenizer := kept.get(tokenizers.FILES[0]):
        is_bytes = tokenizer.read_bytes() == tokenizers.files_of("bytes")[tokenizers.FILES[0]]
        data["tokenizer"] = "bytes" if is_bytes else None
    if data.get("chat_template") and TEMPLATE in kept:
        data["chat_template"] = str(run.directory.companions)
    data.setdefault("tokenization_version", 1)  # Shoal 0.1 stored none
    precision = {key: launch.model[key] for key in ("dtype", "param_dtype") if key in launch.model}
    return {
        "trainer": launch.job["trainer"],
        "seed": launch.job["seed"],
        "model": {"pretrained": str(stored.folder)} | precision,
        "data": data,
    }


def _check_accepted(given: Keys, accepted: Collection[str], prefix: str = "") -> None:
    for name, value in given.items():
        key = prefix + name
        if key == "model.pretrained":
            raise JobError(f"model: {name} = {value!r}: give it as MODEL instead")
        if isinstance(value, dict) and value:
            _check_accepted(value, accepted, f"{key}.")
        elif key == "mesh.across_slices" or not any(
            f"{key}.".startswith(f"{a}.") for a in accepted
        ):
            raise JobError(
                f"{key} = {value!r} has no effect on this command; remove it. "
                f"The command takes {', '.join(accepted)}"
            )
