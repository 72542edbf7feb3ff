"""A client of the Ray Jobs API, for running a `shoal` command on a cluster."""

import base64
import json
import logging
import shlex
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from shoal import patching
from shoal.errors import JobError, ShoalError, first_line
from shoal.storage.redaction import without_credentials
from shoal.storage.retries import with_retries

SAVE_S = 600  # from SIGTERM to SIGKILL; Ray's own allowance is 3 s, and Kubernetes's 30 s
_OUTAGE_S = 60
_API_ERRORS = (OSError, RuntimeError)  # no connection, or an HTTP error


@contextmanager
def submitting(address: str | None) -> Iterator[Any]:
    """Yields a client of the Jobs API, and explains any failure to connect or to submit."""
    logging.getLogger("ray.dashboard").setLevel(logging.WARNING)
    try:
        yield _connect(address)
    except Exception as error:  # Ray's client raises many kinds, some of them bare
        reason = without_credentials(f"address = {address!r}: {first_line(error)}")
        raise JobError(
            f"{reason}\nGive the address of Ray's dashboard, such as http://head:8265, "
            "and its token in RAY_AUTH_TOKEN"
        ) from None


def request(call: Callable[[str], Any], job_id: str) -> Any:
    """Calls Ray's Jobs API about a job, retrying through a short loss of the connection."""
    try:
        return with_retries(
            lambda: call(job_id), lambda error: isinstance(error, _API_ERRORS), _OUTAGE_S
        )
    except _API_ERRORS as error:
        raise ShoalError(
            f"Ray does not answer about job {job_id}, which may still be running: "
            + without_credentials(first_line(error))
        ) from None


def packed(content: Any) -> str:
    """Returns JSON data as a value for an environment variable, in which Ray expands nothing."""
    return base64.b64encode(zlib.compress(json.dumps(content).encode())).decode()


def unpacked(text: str) -> Any:
    return json.loads(zlib.decompress(base64.b64decode(text)))


def _connect(address: str | None) -> Any:
    from ray.job_submission import JobSubmissionClient

    # Ray would let these win over an address that was given.
    unset = ("RAY_ADDRESS", "RAY_API_SERVER_ADDRESS") if address else ()
    with patching.environment(dict.fromkeys(unset)):
        return JobSubmissionClient(address)


def entrypoint(arguments: str) -> str:
    """Returns a command that runs the cluster's `shoal`, or else this Python's."""
    return (
        f"if command -v shoal >/dev/null; then exec shoal {arguments}; "
        f"else exec {shlex.quote(sys.executable)} -m shoal {arguments}; fi"
    )
