"""Agreement between the ranks, through rank 0's key-value store and without any device.

Only rank 0 reads every rank's value, and it deletes each key once it has served. So a round costs
the other ranks the same on any number of hosts, and a long run leaves nothing behind.
"""

import itertools
import json
from collections.abc import Callable
from typing import Any

import jax

from shoal.worker.jax_internals import coordination_client

FOREVER_S = 24 * 3600  # giving up is the coordinator's decision


class Peers:
    """All ranks make the same calls in the same order, so each thread needs its own `scope`."""

    def __init__(self, scope: str, before_waiting: Callable[[], None] = lambda: None) -> None:
        self._scope, self._rounds = f"shoal/{scope}", itertools.count()
        self._before_waiting = before_waiting

    def reduce(self, value: Any, combine: Callable[[list[Any]], Any]) -> Any:
        """Returns, on every rank, what rank 0's `combine` makes of all the ranks' values."""
        self._before_waiting()
        if jax.process_count() == 1:
            return _as_sent(combine([_as_sent(value)]))
        client, number = coordination_client(), next(self._rounds)
        name = f"{self._scope}/{number}"
        client.key_value_set(f"{name}/values/{jax.process_index():06}", json.dumps(value))
        client.wait_at_barrier(self._scope, FOREVER_S * 1000)
        if jax.process_index() == 0:
            entries = sorted(client.key_value_dir_get(f"{name}/values/"))
            result = combine([json.loads(text) for _, text in entries])
            client.key_value_set(f"{name}/result", json.dumps(result))
            client.key_value_delete(f"{self._scope}/{number - 1}/")  # all are past that round
        return json.loads(client.blocking_key_value_get(f"{name}/result", FOREVER_S * 1000))

    def gather(self, value: Any) -> list[Any]:
        """Returns every rank's value on rank 0, and an empty list on the others."""
        values: list[Any] = []
        self.reduce(value, values.extend)
        return values

    def first(self, value: Any) -> Any:
        """Returns the value of the lowest rank that has one, or else None."""
        return self.reduce(value, lambda values: next(filter(None, values), None))

    def broadcast(self, value: Any) -> Any:
        """Returns rank 0's value."""
        return self.reduce(value, lambda values: values[0])

    def barrier(self) -> None:
        self._before_waiting()
        if jax.process_count() > 1:
            coordination_client().wait_at_barrier(self._scope, FOREVER_S * 1000)


def _as_sent(value: Any) -> Any:
    return json.loads(json.dumps(value))
