"""The grouped product as Pallas kernels for GPUs, where `lax.ragged_dot` becomes a dense one."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton

HEIGHT, DEPTH = 128, 64  # of a tile: its rows, and its part of the dimension that is summed over


@partial(jax.custom_vjp, nondiff_argnums=(3,))
def grouped_matmul(
    x: jax.Array, weights: jax.Array, sizes: jax.Array, interpret: bool
) -> jax.Array:
    """x [row, in] by weights [group, out, in], both multiples of 64. Other rows give zeros."""
    return _by_group(x, weights, sizes, True, interpret)


def _forward(x: jax.Array, weights: jax.Array, sizes: jax.Array, interpret: bool) -> Any:
    return grouped_matmul(x, weights, sizes, interpret), (x, weights, sizes)


def _backward(interpret: bool, saved: Any, dy: jax.Array) -> Any:
    x, weights, sizes = saved
    groups, outputs, inputs = weights.shape
    high, wide = _side(outputs), _side(inputs)

    def kernel(dy: Any, x: Any, begins: Any, ends: Any, d_weights: Any) -> None:
        begin, end = begins[pl.program_id(2)], ends[pl.program_id(2)]

        def add_tile(number: jax.Array, total: jax.Array) -> jax.Array:
            start = begin + number * DEPTH
            inside = (start + jnp.arange(DEPTH) < end)[:, None]
            left, right = (jnp.where(inside, a[pl.ds(start, DEPTH)], 0) for a in (dy, x))
            return total + triton.dot(left.T, right)

        tiles = jax.lax.div(end - begin + DEPTH - 1, DEPTH)
        total = jax.lax.fori_loop(0, tiles, add_tile, jnp.zeros((high, wide)))
        d_weights[...] = total.astype(d_weights.dtype)

    rows, anywhere = len(x) + HEIGHT, pl.BlockSpec()
    d_weights = pl.pallas_call(
        kernel,
        jax.ShapeDtypeStruct(weights.shape, weights.dtype),
        grid=(outputs // high, inputs // wide, groups),
        in_specs=[
            pl.BlockSpec((rows, high), lambda o, i, g: (0, o)),
            pl.BlockSpec((rows, wide), lambda o, i, g: (0, i)),
            *[anywhere] * 2,
        ],
        out_specs=pl.BlockSpec((None, high, wide), lambda o, i, g: (g, o, i)),
        **_options("grouped_outer_product", interpret),
    )(_padded(dy), _padded(x), jnp.cumsum(sizes) - sizes, jnp.cumsum(sizes))
    return _by_group(dy, weights, sizes, False, interpret), d_weights, None


grouped_matmul.defvjp(_forward, _backward)


def _by_group(
    x: jax.Array, weights: jax.Array, sizes: jax.Array, transposed: bool, interpret: bool
) -> jax.Array:
    width = weights.shape[1 if transposed else 2]
    wide, tiles = _side(width), -(-sizes // HEIGHT)
    # Each tile lies inside one group. Those past the last begin after its end, and do nothing.
    number = jnp.arange(len(x) // HEIGHT + len(sizes))
    groups = jnp.sum(number[:, None] >= jnp.cumsum(tiles)[:-1], 1)
    ends = jnp.cumsum(sizes)[groups]
    begins = ends - sizes[groups] + (number - (jnp.cumsum(tiles) - tiles)[groups]) * HEIGHT

    def kernel(x: Any, weights: Any, groups: Any, begins: Any, ends: Any, y: Any) -> None:
        group, begin, end = (array[pl.program_id(0)] for array in (groups, begins, ends))
        rows, columns = pl.ds(begin, HEIGHT), pl.ds(pl.program_id(1) * wide, wide)

        def add_part(part: jax.Array, total: jax.Array) -> jax.Array:
            inner = pl.ds(part * DEPTH, DEPTH)
            matrix = (
                weights[group, columns, inner].T if transposed else weights[group, inner, columns]
            )
            return total + triton.dot(x[rows, inner], matrix)

        @pl.when(begin < end)
        def _() -> None:
            total = jax.lax.fori_loop(0, x.shape[1] // DEPTH, add_part, jnp.zeros((HEIGHT, wide)))
            inside = jnp.broadcast_to((begin + jnp.arange(HEIGHT) < end)[:, None], total.shape)
            triton.store(y.at[rows, columns], total.astype(y.dtype), mask=inside)

    y = pl.pallas_call(
        kernel,
        jax.ShapeDtypeStruct((len(x) + HEIGHT, width), x.dtype),
        grid=(len(number), width // wide),
        **_options("grouped_product", interpret),
    )(_padded(x), weights, groups, begins, ends)
    return jnp.where(jnp.arange(len(x))[:, None] < sizes.sum(), y[: len(x)], 0)


def _padded(rows: jax.Array) -> jax.Array:
    """So that a group's last tile may hang over the end."""
    return jnp.pad(rows, [(0, HEIGHT), (0, 0)])


def _side(length: int) -> int:
    return DEPTH if length % HEIGHT else HEIGHT


def _options(name: str, interpret: bool) -> dict[str, Any]:
    tuning = triton.CompilerParams(num_warps=8, num_stages=2)
    return {"name": name, "interpret": interpret, "compiler_params": tuning}
