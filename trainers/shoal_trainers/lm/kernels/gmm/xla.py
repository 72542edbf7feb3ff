"""Runs each expert on its own tokens, one tile at a time, as XLA loops for any device.

`lax.ragged_dot` multiplies every row by every matrix on CPU and on several accelerators. Here a
tile is gathered, taken through the whole expert and added to the result, so no array has a row for
each (token, expert) pair. The backward pass recomputes a tile, which costs no more than saving it.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from shoal_trainers.lm.kernels.gmm.permute import ExpertFn
from shoal_trainers.lm.remat import checkpoint_name

_MIN_TILE_SIZE = 8


class _Tile(NamedTuple):
    """Indices for one tile of an expert's rows. They are out of bounds in padding rows."""

    tokens: jax.Array
    pairs: jax.Array  # into the flattened [token, top-k] arrays

    def rows(self, x: jax.Array) -> jax.Array:
        return x.at[self.tokens].get(mode="clip", wrap_negative_indices=False)

    def gates(self, gates: jax.Array) -> jax.Array:
        """Padding rows get a gate of zero, so they add nothing to a value or a gradient."""
        return gates.ravel().at[self.pairs].get(mode="fill", fill_value=0)


def tiled_experts(
    expert: ExpertFn,
    max_tile_size: int,
    weights: Any,
    x: jax.Array,
    expert_ids: jax.Array,
    gates: jax.Array,
) -> jax.Array:
    """Returns each token's gated sum over its experts. An id past the last expert adds 0."""
    num_experts = len(jax.tree.leaves(weights)[0])
    order = jnp.argsort(expert_ids.ravel())
    sizes = jnp.bincount(expert_ids.ravel(), length=num_experts)
    # An expert wastes half a tile on average, so tiles shrink with the groups.
    tile_size = max(_MIN_TILE_SIZE, min(max_tile_size, expert_ids.size // num_experts // 2))

    def loop_over_tiles(order: jax.Array, group: Any, body: Callable[..., Any], init: Any) -> Any:
        begin, end = group

        def step(number: jax.Array, carry: Any) -> Any:
            slots = begin + number * tile_size + jnp.arange(tile_size)
            pairs = jnp.where(slots < end, order.at[slots].get(mode="clip"), len(order))
            return body(_Tile(pairs // expert_ids.shape[1], pairs), carry)

        return jax.lax.fori_loop(0, -((begin - end) // tile_size), step, init)

    plan = checkpoint_name((order, (jnp.cumsum(sizes) - sizes, jnp.cumsum(sizes))), "small")
    return _experts(partial(expert, _matmul), loop_over_tiles, plan, weights, x, gates)


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _experts(
    expert: Any, loop_over_tiles: Any, plan: Any, weights: Any, x: Any, gates: Any
) -> jax.Array:
    order, groups = plan

    def add_expert(y: jax.Array, scanned: Any) -> Any:
        weights, group = scanned

        def add_tile(tile: _Tile, y: jax.Array) -> jax.Array:
            return _scatter_add(y, tile.tokens, expert(weights, tile.rows(x), tile.gates(gates)))

        return loop_over_tiles(order, group, add_tile, y), None

    return jax.lax.scan(add_expert, jnp.zeros(x.shape), (weights, groups))[0].astype(x.dtype)


def _forward(expert: Any, loop_over_tiles: Any, *operands: Any) -> Any:
    return _experts(expert, loop_over_tiles, *operands), operands


def _backward(expert: Any, loop_over_tiles: Any, operands: Any, dy: jax.Array) -> Any:
    (order, groups), weights, x, gates = operands

    def add_expert(totals: Any, scanned: Any) -> Any:
        weights, group = scanned

        def add_tile(tile: _Tile, totals: Any) -> Any:
            d_weights, dx, d_gates = totals
            _, vjp = jax.vjp(expert, weights, tile.rows(x), tile.gates(gates))
            d_tile_weights, d_rows, d_tile_gates = vjp(tile.rows(dy))
            return (
                jax.tree.map(jnp.add, d_weights, d_tile_weights),
                _scatter_add(dx, tile.tokens, d_rows),
                _scatter_add(d_gates, tile.pairs, d_tile_gates),
            )

        zeros = jax.tree.map(lambda matrix: jnp.zeros(matrix.shape), weights)
        d_weights, *totals = loop_over_tiles(order, group, add_tile, (zeros, *totals))
        return totals, jax.tree.map(lambda d, matrix: d.astype(matrix.dtype), d_weights, weights)

    init = [jnp.zeros(x.shape), jnp.zeros(gates.size)]
    (dx, d_gates), d_weights = jax.lax.scan(add_expert, init, (weights, groups))
    return None, d_weights, dx.astype(x.dtype), d_gates.reshape(gates.shape).astype(gates.dtype)


_experts.defvjp(_forward, _backward)


def _matmul(rows: jax.Array, matrix: jax.Array) -> jax.Array:
    return jnp.einsum("ri,oi->ro", rows, matrix)


def _scatter_add(array: jax.Array, indices: jax.Array, values: jax.Array) -> jax.Array:
    return array.at[indices].add(values.astype(array.dtype), mode="drop", indices_are_sorted=True)
