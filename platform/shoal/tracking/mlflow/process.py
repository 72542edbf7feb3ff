"""Runs the MLflow mirror in its own process, so that no server can slow or stop training."""

import os
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from shoal.rundir.directory import RunDirectory
from shoal.storage.redaction import without_credentials
from shoal.tracking.console import Console
from shoal.tracking.mlflow.uri import NO_TELEMETRY

_MIRROR = "shoal.tracking.mlflow.mirror"
_CATCH_UP_S = 60
# The mirror does its own retrying; MLflow's defaults block a call for minutes.
_IMPATIENT = {"MLFLOW_HTTP_REQUEST_TIMEOUT": "10", "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0"}


@contextmanager
def tracking(
    directory: RunDirectory, launch: int, uri: str, console: Console
) -> Iterator[Callable[[], None]]:
    """Mirrors the journal until the block ends, then gives MLflow a moment to catch up.

    Yields a function that starts the catching up early, once the journal is complete.
    """
    directory.logs.mkdir(parents=True, exist_ok=True)
    with (directory.logs / f"launch-{launch}-mlflow.log").open("w") as log:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", _MIRROR, str(directory.root), str(launch)],
            stdin=subprocess.PIPE,  # its end tells the mirror to finish
            stdout=subprocess.PIPE,
            stderr=log,
            env=_IMPATIENT | dict(os.environ) | NO_TELEMETRY | {"MLFLOW_TRACKING_URI": uri},
            text=True,
            start_new_session=True,  # out of reach of Ctrl-C
        )

    def relay_warnings() -> None:
        for line in process.stdout or ():
            console.warn(line.rstrip())

    relay = threading.Thread(target=relay_warnings, daemon=True)
    relay.start()
    with process:
        try:
            assert process.stdin
            yield process.stdin.close
        finally:
            _finish(process)
            relay.join()
            if process.returncode:
                console.say(
                    f"MLflow at {without_credentials(uri)} lacks the end of this run. "
                    "The journal has it, and the same command sends it"
                )


def _finish(process: subprocess.Popen[str]) -> None:
    assert process.stdin
    process.stdin.close()
    try:
        process.wait(_CATCH_UP_S)
    except (subprocess.TimeoutExpired, KeyboardInterrupt):
        process.kill()
        process.wait()
