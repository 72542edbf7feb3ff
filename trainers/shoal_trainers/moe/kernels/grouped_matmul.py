"""Multiplies each group of sorted rows by its own matrix, at a cost that follows the rows.

`lax.ragged_dot` multiplies every row by every matrix on CPU and on several accelerators. Here a
loop visits tiles of rows, each inside one group.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

_SMALLEST_TILE = 8


@partial(jax.custom_vjp, nondiff_argnums=(3,))
def grouped_matmul(
    x: jax.Array, weights: jax.Array, sizes: jax.Array, tile: int = 128
) -> jax.Array:
    """x [row, in] by weights [group, out, in]. Rows past the last group give zeros."""
    return _product("ri,oi->ro", x, weights, sizes, weights.shape[1], tile)


def _forward(x: jax.Array, weights: jax.Array, sizes: jax.Array, tile: int) -> Any:
    return grouped_matmul(x, weights, sizes, tile), (x, weights, sizes)


def _backward(tile: int, saved: Any, dy: jax.Array) -> Any:
    x, weights, sizes = saved

    def add_tile(dw: jax.Array, group: jax.Array, start: jax.Array, inside: jax.Array) -> jax.Array:
        rows, cotangents = (jnp.where(inside, _tile(a, start, inside), 0) for a in (x, dy))
        outer = jnp.einsum("ro,ri->oi", cotangents, rows, preferred_element_type=jnp.float32)
        return jax.lax.dynamic_update_index_in_dim(dw, dw[group] + outer, group, 0)

    dx = _product("ro,oi->ri", dy, weights, sizes, weights.shape[2], tile)
    dw = _for_each_tile(add_tile, jnp.zeros(weights.shape, jnp.float32), sizes, len(x), tile)
    return dx, dw.astype(weights.dtype), None


grouped_matmul.defvjp(_forward, _backward)


def _product(
    subscripts: str, x: jax.Array, weights: jax.Array, sizes: jax.Array, width: int, tile: int
) -> jax.Array:
    def fill_tile(y: jax.Array, group: jax.Array, start: jax.Array, inside: jax.Array) -> jax.Array:
        product = jnp.einsum(subscripts, _tile(x, start, inside), weights[group])
        product = jnp.where(inside, product, _tile(y, start, inside))
        return jax.lax.dynamic_update_slice_in_dim(y, product, start, 0)

    return _for_each_tile(fill_tile, jnp.zeros((len(x), width), x.dtype), sizes, len(x), tile)


def _for_each_tile(
    visit: Callable[..., jax.Array], result: jax.Array, sizes: jax.Array, rows: int, tile: int
) -> jax.Array:
    """Calls `visit(result, group, first row, which of the tile's rows are its own)`."""
    # A group wastes half a tile on average, so tiles shrink with the groups.
    height = min(rows, max(_SMALLEST_TILE, min(tile, rows // len(sizes) // 2)))
    tiles = -(-sizes // height)
    last_tile, last_row = jnp.cumsum(tiles), jnp.cumsum(sizes)

    number = jnp.arange(rows // height + len(sizes))
    group = jnp.sum(number[:, None] >= last_tile[:-1], 1)
    begin = (last_row - sizes)[group] + (number - (last_tile - tiles)[group]) * height
    end = last_row[group]

    def step(i: jax.Array, result: jax.Array) -> jax.Array:
        start = jnp.minimum(begin[i], rows - height)
        row = (start + jnp.arange(height))[:, None]
        return visit(result, group[i], start, (begin[i] <= row) & (row < end[i]))

    return jax.lax.fori_loop(0, last_tile[-1], step, result)


def _tile(array: jax.Array, start: jax.Array, inside: jax.Array) -> jax.Array:
    return jax.lax.dynamic_slice_in_dim(array, start, len(inside))
