"""`map` on the Ray cluster, for preparing data before any host is reserved."""

import itertools
import pickle
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from typing import Any

import ray

_LOCAL_CALLS = 8  # so few are done sooner than Ray starts a worker
_MOST_AT_ONCE = 64  # about what one process can read for


def parallel_map(function: Callable[[Any], Any], items: Iterable[Any]) -> Iterator[Any]:
    """In order, with few items in memory. Ray repeats the calls of a node that it loses."""
    items = iter(items)
    first = list(itertools.islice(items, _LOCAL_CALLS + 1))
    cpus = int(ray.available_resources().get("CPU", 0)) if len(first) > _LOCAL_CALLS else 0
    if cpus < 2:
        yield from map(function, itertools.chain(first, items))
        return
    call, shared = ray.remote(_call), ray.put(pickle.dumps(function))
    under_way: deque[Any] = deque()
    for item in itertools.chain(first, items):
        under_way.append(call.remote(shared, item))
        if len(under_way) > min(2 * cpus, _MOST_AT_ONCE):
            yield ray.get(under_way.popleft())
    yield from map(ray.get, under_way)


def _call(function: Any, item: Any) -> Any:
    return _loaded(function)(item)


@lru_cache(1)
def _loaded(function: bytes) -> Any:
    """Once for each of Ray's workers: a tokenizer takes up to a second."""
    return pickle.loads(function)
