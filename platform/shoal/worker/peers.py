"""Agreement between the ranks, through rank 0's key-value store and without any device."""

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
        self._names = (f"shoal/{scope}/{number}" for number in itertools.count())
        self._before_waiting = before_waiting

    def all_gather(self, value: Any) -> list[Any]:
        """Returns every rank's value, once all have given theirs."""
        self._before_waiting()
        client, name = coordination_client(), next(self._names)
        client.key_value_set(f"{name}/{jax.process_index():06}", json.dumps(value))
        client.wait_at_barrier(name, FOREVER_S * 1000)
        return [json.loads(text) for _, text in sorted(client.key_value_dir_get(f"{name}/"))]

    def broadcast(self, value: Any) -> Any:
        """Returns rank 0's value."""
        self._before_waiting()
        client, name = coordination_client(), next(self._names)
        if jax.process_index() == 0:
            client.key_value_set(name, json.dumps(value))
        return json.loads(client.blocking_key_value_get(name, FOREVER_S * 1000))
