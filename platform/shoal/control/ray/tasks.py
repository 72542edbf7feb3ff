"""Runs independent tasks on a Ray cluster's free CPUs, before any host is reserved."""

import os
import pickle
import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from shoal.control.ray.cluster import CORE, usable_cores
from shoal.errors import MissingInput, RunFailed, ShoalError, first_line

_POLL_S = 0.5
_RETRIES = 10  # of a task whose node or process dies
_FEWEST_IN_FLIGHT = 64  # waiting tasks are what makes the autoscaler add nodes


@dataclass
class RayTasks:
    """Tasks that other nodes cannot run, because only this one has their files, run here."""

    variables: Mapping[str, str]  # of the tasks' environment
    import_root: str
    poll: Callable[[float], None]  # is told the share that is done, and may raise to end the work
    warn: Callable[[str], None]

    def __call__(
        self, function: Callable[[Any], Any], items: Sequence[Any]
    ) -> Iterator[tuple[int, Any]]:
        """Yields each item's index and result, as they finish."""
        setup = ray.put((dict(self.variables), self.import_root, pickle.dumps(function)))
        waiting, done, only_here = deque(range(len(items))), 0, False
        running: dict[Any, tuple[int, bool]] = {}
        try:
            while waiting or running:
                options, limit = _here() if only_here else _anywhere()
                while waiting and len(running) < limit:
                    index = waiting.popleft()
                    running[_call.options(**options).remote(setup, items[index])] = index, only_here
                self.poll(done / len(items))
                for finished in ray.wait([*running], timeout=_POLL_S)[0]:
                    (index, ran_here), result = running.pop(finished), _result_of(finished)
                    if isinstance(result, MissingInput) and not ran_here:
                        if not only_here:
                            self.warn(f"only this node prepares data, since on another {result}")
                        only_here = True
                        waiting.appendleft(index)
                    elif isinstance(result, ShoalError):
                        raise result
                    else:
                        done += 1
                        yield index, result
        finally:
            for unfinished in running:
                ray.cancel(unfinished, force=True)


def _anywhere() -> tuple[dict[str, Any], int]:
    """Returns the tasks' options, and how many to submit at once."""
    offered = ray.cluster_resources()
    if CORE in offered:
        return {"num_cpus": 0, "resources": {CORE: 1}}, _FEWEST_IN_FLIGHT
    limit = max(_FEWEST_IN_FLIGHT, 2 * int(offered.get("CPU", 0)))
    return {"num_cpus": 1, "scheduling_strategy": "SPREAD"}, limit


def _here() -> tuple[dict[str, Any], int]:
    node = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    return {"num_cpus": 0, "scheduling_strategy": node}, usable_cores()  # a head may offer no CPU


def _result_of(finished: Any) -> Any:
    try:
        return ray.get(finished)
    except ray.exceptions.RayError as error:
        cause = getattr(error, "cause", error)
        raise RunFailed(
            f"a task that prepares data failed with {type(cause).__name__}: {first_line(cause)}. "
            "The same command goes on from the finished tasks"
        ) from error


@ray.remote(max_retries=_RETRIES)
def _call(setup: tuple[dict[str, str], str, bytes], item: Any) -> Any:
    """Returns a `ShoalError` instead of raising it, since Ray would add a traceback to it."""
    variables, import_root, function = setup
    os.environ.update(variables)
    if import_root not in sys.path:
        sys.path.append(import_root)
    try:
        return _unpickled(function)(item)
    except ShoalError as error:
        return error


@lru_cache(1)
def _unpickled(function: bytes) -> Any:
    """Once for each Ray worker, since a tokenizer takes up to a second."""
    return pickle.loads(function)
