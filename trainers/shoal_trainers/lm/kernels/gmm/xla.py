"""Each expert on its own tokens, a tile of them at a time, for any device.

`lax.ragged_dot` multiplies every row by every matrix on CPU and on several accelerators. Here a
tile is gathered, taken through the whole expert and added to the result, so no array has a row for
each choice. The backward pass computes a tile again, which costs no more than storing it would.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from shoal_trainers.lm.kernels.gmm.permute import Expert
from shoal_trainers.lm.remat import kept

_SMALLEST_TILE = 8


class _Tile(NamedTuple):
    """Both point past the end in rows that the expert's tokens do not fill."""

    tokens: jax.Array
    choices: jax.Array  # places in the flattened choices

    def rows(self, x: jax.Array) -> jax.Array:
        return x.at[self.tokens].get(mode="clip", wrap_negative_indices=False)

    def gates(self, gates: jax.Array) -> jax.Array:
        """Zero in the unfilled rows, which therefore add nothing to a value or a gradient."""
        return gates.ravel().at[self.choices].get(mode="fill", fill_value=0)


def tiled_experts(
    expert: Expert, tile: int, matrices: Any, x: jax.Array, choices: jax.Array, gates: jax.Array
) -> jax.Array:
    """Each token's sum over its choices. The choice of a non-existent expert gives 0."""
    count = len(jax.tree.leaves(matrices)[0])
    order, sizes = jnp.argsort(choices.ravel()), jnp.bincount(choices.ravel(), length=count)
    # An expert wastes half a tile on average, so tiles shrink with the queues.
    height = max(_SMALLEST_TILE, min(tile, choices.size // count // 2))

    def over_tiles(order: jax.Array, queue: Any, visit: Callable[..., Any], start: Any) -> Any:
        begin, end = queue

        def step(number: jax.Array, result: Any) -> Any:
            seats = begin + number * height + jnp.arange(height)
            places = jnp.where(seats < end, order.at[seats].get(mode="clip"), len(order))
            return visit(_Tile(places // choices.shape[1], places), result)

        return jax.lax.fori_loop(0, -((begin - end) // height), step, start)

    plan = kept("small", (order, (jnp.cumsum(sizes) - sizes, jnp.cumsum(sizes))))
    return _sums(partial(expert, _product), over_tiles, plan, matrices, x, gates)


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _sums(expert: Any, over_tiles: Any, plan: Any, matrices: Any, x: Any, gates: Any) -> jax.Array:
    order, queues = plan

    def add_expert(y: jax.Array, own: Any) -> Any:
        weights, queue = own

        def add_tile(tile: _Tile, y: jax.Array) -> jax.Array:
            return _add(y, tile.tokens, expert(weights, tile.rows(x), tile.gates(gates)))

        return over_tiles(order, queue, add_tile, y), None

    return jax.lax.scan(add_expert, jnp.zeros(x.shape), (matrices, queues))[0].astype(x.dtype)


def _forward(expert: Any, over_tiles: Any, *operands: Any) -> Any:
    return _sums(expert, over_tiles, *operands), operands


def _backward(expert: Any, over_tiles: Any, operands: Any, dy: jax.Array) -> Any:
    (order, queues), matrices, x, gates = operands

    def add_expert(totals: Any, own: Any) -> Any:
        weights, queue = own

        def add_tile(tile: _Tile, totals: Any) -> Any:
            d_weights, dx, d_gates = totals
            _, pull_back = jax.vjp(expert, weights, tile.rows(x), tile.gates(gates))
            more, d_rows, d_own_gates = pull_back(tile.rows(dy))
            return (
                jax.tree.map(jnp.add, d_weights, more),
                _add(dx, tile.tokens, d_rows),
                _add(d_gates, tile.choices, d_own_gates),
            )

        zeros = jax.tree.map(lambda matrix: jnp.zeros(matrix.shape), weights)
        d_weights, *totals = over_tiles(order, queue, add_tile, (zeros, *totals))
        return totals, jax.tree.map(lambda d, matrix: d.astype(matrix.dtype), d_weights, weights)

    start = [jnp.zeros(x.shape), jnp.zeros(gates.size)]
    (dx, d_gates), d_matrices = jax.lax.scan(add_expert, start, (matrices, queues))
    return None, d_matrices, dx.astype(x.dtype), d_gates.reshape(gates.shape).astype(gates.dtype)


_sums.defvjp(_forward, _backward)


def _product(rows: jax.Array, matrix: jax.Array) -> jax.Array:
    return jnp.einsum("ri,oi->ro", rows, matrix)


def _add(array: jax.Array, places: jax.Array, values: jax.Array) -> jax.Array:
    return array.at[places].add(values.astype(array.dtype), mode="drop", indices_are_sorted=True)
