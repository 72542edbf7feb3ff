"""The MLflow UI on a local store."""

import os
import socket
import sys
from pathlib import Path
from typing import NoReturn

from shoal.errors import JobError
from shoal.job.paths import SQLITE
from shoal.rundir.directory import RunDirectory
from shoal.sdk import Run
from shoal.tracking.store import LOCAL_NAME, NO_TELEMETRY, local_database

_HOST = "127.0.0.1"
# MLflow's job runner is several more processes, and only its generative-AI features use it.
_NO_JOB_RUNNER = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}


def serve(place: Path, port: int) -> NoReturn:
    """Becomes the server, so that ending this process ends it."""
    database = _find_database(place)
    with socket.socket() as probe:
        if probe.connect_ex((_HOST, port)) == 0:
            raise JobError(f"--port {port} is in use; choose another")
    print(f"MLflow will be at http://{_HOST}:{port} in a moment. Ctrl-C ends it.", flush=True)
    options = {
        "backend-store-uri": f"{SQLITE}{database}",
        "artifacts-destination": database.with_name("mlflow-artifacts"),
        "host": _HOST,
        "port": port,
        "workers": 1,
        "uvicorn-opts": "--log-level warning",
    }
    command = [
        sys.executable,
        "-m",
        "mlflow",
        "server",
        *(f"--{k}={v}" for k, v in options.items()),
    ]
    os.execve(sys.executable, command, _NO_JOB_RUNNER | dict(os.environ) | NO_TELEMETRY)


def _find_database(place: Path) -> Path:
    database = (place if place.is_file() else place / LOCAL_NAME).absolute()
    if RunDirectory(place).exists() and (uri := Run(place).tracking_uri):
        if (recorded := local_database(uri)) is None:
            raise JobError(f"{place} is tracked at {uri}; open that address")
        # A run that was copied elsewhere has its store beside it.
        database = recorded if recorded.exists() else place.absolute().parent / LOCAL_NAME
    if not database.is_file():
        raise JobError(
            f"{database} does not exist; give a run's directory, as in shoal ui runs/dsa"
        )
    return database
