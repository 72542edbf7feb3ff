"""Opens an MLflow store and its experiment. SQLite and Databricks have rules of their own."""

import itertools
import math
import tempfile
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from filelock import FileLock
from mlflow import MlflowClient
from mlflow.entities import LifecycleStage
from mlflow.exceptions import MlflowException

from shoal.job.path_keys import SQLITE
from shoal.tracking.mlflow.uri import LOCAL_ARTIFACTS, is_databricks, local_database

_TRAINING = {"mlflow.experimentKind": "custom_model_development"}  # not generative AI
_DATABRICKS_STEPS = 20_000  # for each of 50 metrics, since a run there holds a million points


class Store:
    def __init__(self, uri: str) -> None:
        self._uri, self._database = uri, local_database(uri)
        with self.lock():
            if self._database and not self._database.exists():
                _create_database(self._database)
            self.client = MlflowClient(uri)

    def lock(self) -> AbstractContextManager[object]:
        """Keeps the runs that share a SQLite store from creating the same things at once."""
        if not self._database:
            return nullcontext()
        self._database.parent.mkdir(parents=True, exist_ok=True)
        return FileLock(f"{self._database}.lock")

    def experiment(self, name: str) -> tuple[str, str | None]:
        """Returns the id of the experiment to write to, and a notice if this one is deleted."""
        if is_databricks(self._uri) and not name.startswith("/"):
            name = f"/Shared/{name}"  # there, a name is a path in the workspace
        for number in itertools.count(1):  # a deleted experiment keeps its name
            used = name if number == 1 else f"{name} ({number})"
            found = self.client.get_experiment_by_name(used)
            if not found or found.lifecycle_stage == LifecycleStage.ACTIVE:
                break
        notice = (
            f"the MLflow experiment {name!r} is deleted, so this run is in {used!r}; "
            "restore it, or set tracking.experiment"
        )
        identity = found.experiment_id if found else self._create(used)
        return identity, notice if used != name else None

    def stride(self, total_steps: int) -> int:
        """Returns n if the store has room for the metrics of only every n-th step."""
        return math.ceil(total_steps / _DATABRICKS_STEPS) if is_databricks(self._uri) else 1

    def _create(self, name: str) -> str:
        # MLflow's own default puts artifacts under whatever directory is current.
        artifacts = str(self._database.with_name(LOCAL_ARTIFACTS)) if self._database else None
        try:
            return self.client.create_experiment(name, artifacts, _TRAINING)
        except MlflowException:  # another run of a sweep may have been first
            if found := self.client.get_experiment_by_name(name):
                return found.experiment_id
            raise


def _create_database(path: Path) -> None:
    """MLflow makes its tables one by one, and can never open a store whose making was cut short."""
    with tempfile.TemporaryDirectory(prefix=".new-", dir=path.parent) as folder:
        MlflowClient(f"{SQLITE}{folder}/{path.name}").search_experiments()
        Path(folder, path.name).rename(path)
