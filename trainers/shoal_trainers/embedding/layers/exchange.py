"""Rows and gradients between the devices that use them and those that own them.

These run on each device, whose shard is one block of consecutive rows. A device sends each id
once, in rounds of bounded size, so its work follows its own batch and no id is ever dropped.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from shoal_trainers.embedding.layers.sparse_core import LANES, NO_ROW, add, take

State = TypeVar("State")
_HEADROOM = 2  # a round has room for so many times an even spread


@dataclass(frozen=True)
class Exchange:
    axes: tuple[str, ...]
    shard_rows: int

    def fetch(self, shard: jax.Array, ids: jax.Array) -> jax.Array:
        if not self.axes:
            return take(shard, ids)
        wanted, places = _distinct(ids)

        def serve(found: jax.Array, sent: jax.Array, rows: jax.Array) -> jax.Array:
            return add(found, sent, self._swap(take(shard, rows)))

        found = jnp.zeros((len(ids), shard.shape[1]), shard.dtype)
        return take(self._in_rounds(serve, found, wanted), places)

    def deliver(
        self,
        receive: Callable[[State, jax.Array, jax.Array], State],
        state: State,
        ids: jax.Array,
        gradients: jax.Array,
    ) -> State:
        """`receive(state, rows, sums)` gets each row of the shard once, with all its gradients."""
        wanted, sums = _summed(ids, gradients)
        if not self.axes:
            return receive(state, wanted, sums)

        def serve(state: State, sent: jax.Array, rows: jax.Array) -> State:
            return receive(state, *_summed(rows, self._swap(take(sums, sent))))

        return self._in_rounds(serve, state, wanted)

    def _in_rounds(
        self, serve: Callable[[State, jax.Array, jax.Array], State], state: State, wanted: jax.Array
    ) -> State:
        """`serve` gets the places in `wanted` that go out, and the shard's rows that come in."""
        owners = jax.lax.axis_size(self.axes)
        most = min(len(wanted), self.shard_rows)  # that one owner can be asked for
        room = in_lanes(min(most, -(-_HEADROOM * len(wanted) // owners)))
        first_rows = jnp.arange(owners + 1) * self.shard_rows
        bounds = jnp.searchsorted(wanted, first_rows)

        def one_round(progress: Any) -> Any:
            _, starts, state = progress
            places = starts[:, None] + jnp.arange(room + 1)
            ids = jnp.where(places < bounds[1:, None], wanted.at[places].get(mode="clip"), NO_ROW)
            # All senders stop at the same id, so that a row's gradients arrive together.
            stop = jax.lax.pmin(ids[:, -1:], self.axes) if room < most else ids[:, -1:]
            goes = ids[:, :-1] < stop
            sent = jnp.where(goes, places[:, :-1], NO_ROW).ravel()
            rows = jnp.where(goes, ids[:, :-1] - first_rows[:-1, None], NO_ROW).ravel()
            return (stop < NO_ROW).any(), starts + goes.sum(1), serve(state, sent, self._swap(rows))

        # The usual, single round stands outside the loop, where dense work can overlap it.
        progress = one_round((True, bounds[:-1], state))
        if room < most:
            progress = jax.lax.while_loop(lambda progress: progress[0], one_round, progress)
        return progress[2]

    def _swap(self, by_device: jax.Array) -> jax.Array:
        return jax.lax.all_to_all(by_device, self.axes, 0, 0, tiled=True)


def in_lanes(count: int) -> int:
    return -(-count // LANES) * LANES


def _distinct(ids: jax.Array) -> tuple[jax.Array, jax.Array]:
    """In order, and each id's place among them."""
    return jnp.unique(ids, return_inverse=True, size=len(ids), fill_value=NO_ROW)


def _summed(ids: jax.Array, gradients: jax.Array) -> tuple[jax.Array, jax.Array]:
    rows, places = _distinct(ids)
    return rows, add(jnp.zeros_like(gradients), jnp.where(ids == NO_ROW, NO_ROW, places), gradients)
