"""What tells one MLflow run from another: its name, its data sets and its code."""

import hashlib
import json
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any

from mlflow.entities import Dataset, DatasetInput, InputTag

from shoal.storage.redaction import without_credentials
from shoal.tracking.events import Launched

_MAX_NAME, _MAX_SOURCE = 100, 10_000


def names_to_try(launch: Launched) -> list[str]:
    """A run takes the first of these that no other run in its experiment has."""
    name, folder = launch.job["name"], PurePath(launch.job["run_dir"]).name
    return [name, *[f"{name} ({folder})"] * (folder != name), f"{name} ({launch.run_id[:6]})"]


def code_tags(launch: Launched) -> dict[str, str]:
    tags = {f"shoal.code.{key}": value for key, value in launch.code.items()}
    commit = launch.code.get("git_commit")
    return tags | ({"mlflow.source.git.commit": commit} if commit else {})


def datasets(stages: list[dict[str, Any]]) -> list[DatasetInput]:
    """A data set's digest follows its content, so runs on the same data share it."""
    found = {}
    for stage in stages:
        for split, given in _splits(stage["data"]):
            source = without_credentials(json.dumps(given, ensure_ascii=False))[:_MAX_SOURCE]
            fingerprint = stage["fingerprints"].get(split, source)
            digest = hashlib.sha256(fingerprint.encode()).hexdigest()[:8]
            name = without_credentials(" + ".join(_names(given)))[:_MAX_NAME]
            context = InputTag("mlflow.data.context", "training" if split == "train" else "eval")
            dataset = Dataset(name, digest, "shoal", json.dumps({"uri": source}))
            found[name, digest] = DatasetInput(dataset, [context])
    return list(found.values())


def _splits(data: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    sets = data["eval"] if isinstance(data["eval"], dict) else {}
    splits = {f"eval/{name}": given for name, given in sets.items()} or {"eval": data["eval"]}
    for split, given in ({"train": data["train"]} | splits).items():
        if given and not isinstance(given, float):  # a held-out fraction is part of `train`
            yield split, given


def _names(given: Any) -> list[str]:
    if isinstance(given, list):
        return [name for part in given for name in _names(part)]
    return _names(given["path"]) if isinstance(given, dict) else [PurePath(given).name or given]
