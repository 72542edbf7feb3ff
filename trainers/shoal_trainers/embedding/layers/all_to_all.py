"""The all-to-all that moves rows and gradients between the devices that use and own them.

This code runs inside `shard_map`, where each device owns one block of consecutive table rows. A
device sends each unique id once, in rounds of bounded capacity. So its work is proportional to its
own batch, and no id is ever dropped.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from shoal_trainers.embedding.layers.sparse_core import NO_ROW, gather, round_to_lanes, scatter_add

State = TypeVar("State")
_CAPACITY_FACTOR = 2  # a round's capacity for each owner, over that of evenly spread ids


@dataclass(frozen=True)
class AllToAll:
    axes: tuple[str, ...]  # the mesh axes over which the table is sharded
    shard_rows: int

    def lookup(self, shard: jax.Array, ids: jax.Array) -> jax.Array:
        """Returns the row of each id, from whichever device owns it."""
        if not self.axes:
            return gather(shard, ids)
        unique_ids, inverse = _deduplicate(ids)

        def serve(rows: jax.Array, sent: jax.Array, requested: jax.Array) -> jax.Array:
            return scatter_add(rows, sent, self._all_to_all(gather(shard, requested)))

        rows = jnp.zeros((len(ids), shard.shape[1]), shard.dtype)
        return gather(self._in_rounds(serve, rows, unique_ids), inverse)

    def send_gradients(
        self,
        receive: Callable[[State, jax.Array, jax.Array], State],
        state: State,
        ids: jax.Array,
        gradients: jax.Array,
    ) -> State:
        """Sends gradients to their rows' owners, which fold them into `state`.

        `receive(state, rows, sums)` sees each row of the shard once, with its summed gradient.
        """
        unique_ids, sums = _sum_by_id(ids, gradients)
        if not self.axes:
            return receive(state, unique_ids, sums)

        def serve(state: State, sent: jax.Array, requested: jax.Array) -> State:
            return receive(state, *_sum_by_id(requested, self._all_to_all(gather(sums, sent))))

        return self._in_rounds(serve, state, unique_ids)

    def _in_rounds(
        self, serve: Callable[[State, jax.Array, jax.Array], State], state: State, ids: jax.Array
    ) -> State:
        """Calls `serve(state, sent, requested)` once a round, until all the sorted `ids` are sent.

        `sent` indexes the ids that this device sends. `requested` holds the rows of its own shard
        that the other devices name.
        """
        owners = jax.lax.axis_size(self.axes)
        worst_case = min(len(ids), self.shard_rows)  # the most ids that one owner can be sent
        capacity = round_to_lanes(min(worst_case, -(-_CAPACITY_FACTOR * len(ids) // owners)))
        may_overflow = capacity < worst_case
        first_rows = jnp.arange(owners + 1) * self.shard_rows
        bounds = jnp.searchsorted(ids, first_rows)

        def one_round(loop: Any) -> Any:
            _, starts, state = loop
            indices = starts[:, None] + jnp.arange(capacity + 1)
            window = jnp.where(indices < bounds[1:, None], ids.at[indices].get(mode="clip"), NO_ROW)
            # All senders stop at the same id, so that a row's gradients arrive in one round.
            stop = jax.lax.pmin(window[:, -1:], self.axes) if may_overflow else window[:, -1:]
            is_sent = window[:, :-1] < stop
            sent = jnp.where(is_sent, indices[:, :-1], NO_ROW).ravel()
            rows = jnp.where(is_sent, window[:, :-1] - first_rows[:-1, None], NO_ROW).ravel()
            has_more, starts = (stop < NO_ROW).any(), starts + is_sent.sum(1)
            return has_more, starts, serve(state, sent, self._all_to_all(rows))

        # The first round is usually the only one. Outside the loop, dense work can overlap it.
        loop = one_round((True, bounds[:-1], state))
        if may_overflow:
            loop = jax.lax.while_loop(lambda loop: loop[0], one_round, loop)
        return loop[2]

    def _all_to_all(self, by_device: jax.Array) -> jax.Array:
        return jax.lax.all_to_all(by_device, self.axes, 0, 0, tiled=True)


def _deduplicate(ids: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the sorted unique ids, padded with `NO_ROW`, and each id's index among them."""
    return jnp.unique(ids, return_inverse=True, size=len(ids), fill_value=NO_ROW)


def _sum_by_id(ids: jax.Array, gradients: jax.Array) -> tuple[jax.Array, jax.Array]:
    unique_ids, inverse = _deduplicate(ids)
    sums = jnp.zeros_like(gradients)
    return unique_ids, scatter_add(sums, jnp.where(ids == NO_ROW, NO_ROW, inverse), gradients)
