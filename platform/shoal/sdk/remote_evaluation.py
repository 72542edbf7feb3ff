"""Runs `shoal eval` on one node of a Ray cluster: as a task, or through the Jobs API."""

import json
import os
import time
import warnings
from typing import Any

from shoal.control.ray.address import checked_address
from shoal.control.ray.placement import host_options
from shoal.errors import JobError, RunFailed, ShoalError
from shoal.inference.request import Keys, as_job
from shoal.sdk import jobs_api

_REQUEST_VARIABLE, _REPLY_MARK = "SHOAL_EVALUATION", "shoal-evaluation: "
_POLL_S = 0.5


def evaluate_on(address: str, keys: Keys, sets: dict[str, Any]) -> dict[str, Any]:
    """`address` is the head's host:port, or the URL of its dashboard."""
    launch = _as_ray_job if "://" in address else _as_task
    reply = launch(address, keys, sets, host_options(as_job(keys).cluster))
    for notice in reply["notices"]:
        warnings.warn(notice, stacklevel=3)
    if "error" in reply:
        raise (JobError if reply["exit_code"] == JobError.exit_code else RunFailed)(reply["error"])
    return dict(reply["result"])


def answer_submitted() -> None:
    """Prints the reply to the request that `evaluate_on` sent. It is called on the cluster."""
    reply = _reply(*jobs_api.unpacked(os.environ[_REQUEST_VARIABLE]))
    print(f"\n{_REPLY_MARK}{json.dumps(reply)}")


def _reply(keys: Keys, sets: dict[str, Any]) -> dict[str, Any]:
    from shoal.inference.evaluation import evaluate

    reply: dict[str, Any]
    with warnings.catch_warnings(record=True) as caught:
        try:
            reply = {"result": evaluate(keys, sets)}
        except (ShoalError, OSError) as error:
            reply = {"error": str(error), "exit_code": getattr(error, "exit_code", 1)}
    return reply | {"notices": [str(notice.message) for notice in caught]}


def _as_task(address: str, keys: Keys, sets: dict[str, Any], needs: dict[str, Any]) -> Any:
    import ray

    from shoal.control.ray.cluster import connected

    with connected(as_job(keys), checked_address(address)):
        # One call for each process, since JAX chooses its devices only once.
        task = ray.remote(max_calls=1, **needs)(_reply)
        try:
            return ray.get(task.remote(keys, sets))
        except ray.exceptions.RayError as error:
            raise RunFailed(f"the evaluation failed on the cluster: {error}") from None


def _as_ray_job(address: str, keys: Keys, sets: dict[str, Any], needs: dict[str, Any]) -> Any:
    with jobs_api.submitting(address) as client:
        job_id = client.submit_job(
            entrypoint=jobs_api.entrypoint("eval-submitted"),
            runtime_env={"env_vars": {_REQUEST_VARIABLE: jobs_api.packed([keys, sets])}},
            **{f"entrypoint_{name}": amount for name, amount in needs.items()},
        )
    try:
        while not (info := jobs_api.request(client.get_job_info, job_id)).status.is_terminal():
            time.sleep(_POLL_S)
    except KeyboardInterrupt:
        client.stop_job(job_id)
        raise
    _, found, reply = jobs_api.request(client.get_job_logs, job_id).rpartition(_REPLY_MARK)
    if not found:
        raise RunFailed(f"Ray job {job_id} ended abruptly: {info.message}")
    return json.loads(reply.partition("\n")[0])
