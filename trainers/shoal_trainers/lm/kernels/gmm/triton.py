"""The grouped matmul as Pallas Triton kernels, since `lax.ragged_dot` is dense on GPUs."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton

TILE_M, TILE_K = 128, 64  # a tile's rows, and its extent along the contracted dimension


def grouped_matmul(
    x: jax.Array, weights: jax.Array, group_sizes: jax.Array, interpret: bool
) -> jax.Array:
    """Multiplies x [row, in] by weights [group, out, in]. Rows past the last group give zeros.

    `in` and `out` must be multiples of 64.
    """
    at_least_a_tile = jnp.pad(x, [(0, max(0, TILE_M - len(x))), (0, 0)])
    return _matmul(at_least_a_tile, weights, group_sizes, interpret)[: len(x)]


@partial(jax.custom_vjp, nondiff_argnums=(3,))
def _matmul(x: jax.Array, weights: jax.Array, group_sizes: jax.Array, interpret: bool) -> jax.Array:
    return _gmm(x, weights, group_sizes, True, interpret)


def _forward(x: jax.Array, weights: jax.Array, group_sizes: jax.Array, interpret: bool) -> Any:
    return _matmul(x, weights, group_sizes, interpret), (x, weights, group_sizes)


def _backward(interpret: bool, residuals: Any, dy: jax.Array) -> Any:
    x, weights, group_sizes = residuals
    groups, outputs, inputs = weights.shape
    tile_out, tile_n = _tile_width(outputs), _tile_width(inputs)

    def kernel(dy: Any, x: Any, begins: Any, ends: Any, d_weights: Any) -> None:
        begin, end = begins[pl.program_id(2)], ends[pl.program_id(2)]

        def add_tile(number: jax.Array, acc: jax.Array) -> jax.Array:
            rows, valid = _tile_of_rows(begin + number * TILE_K, end, TILE_K, x.shape[0])
            left, right = (jnp.where(valid, array[rows], 0) for array in (dy, x))
            return acc + triton.dot(left.T, right)

        tiles = jax.lax.div(end - begin + TILE_K - 1, TILE_K)
        acc = jax.lax.fori_loop(0, tiles, add_tile, jnp.zeros((tile_out, tile_n)))
        d_weights[...] = acc.astype(d_weights.dtype)

    rows, unblocked = len(x), pl.BlockSpec()
    d_weights = pl.pallas_call(
        kernel,
        jax.ShapeDtypeStruct(weights.shape, weights.dtype),
        grid=(outputs // tile_out, inputs // tile_n, groups),
        in_specs=[
            pl.BlockSpec((rows, tile_out), lambda o, i, g: (0, o)),
            pl.BlockSpec((rows, tile_n), lambda o, i, g: (0, i)),
            *[unblocked] * 2,
        ],
        out_specs=pl.BlockSpec((None, tile_out, tile_n), lambda o, i, g: (g, o, i)),
        **_options("grouped_matmul_dw", interpret),
    )(dy, x, jnp.cumsum(group_sizes) - group_sizes, jnp.cumsum(group_sizes))
    return _gmm(dy, weights, group_sizes, False, interpret), d_weights, None


_matmul.defvjp(_forward, _backward)


def _gmm(
    x: jax.Array, weights: jax.Array, group_sizes: jax.Array, transposed: bool, interpret: bool
) -> jax.Array:
    width = weights.shape[1 if transposed else 2]
    tile_n, tiles = _tile_width(width), -(-group_sizes // TILE_M)
    # Each tile lies inside one group. Those past the last begin after its end, and do nothing.
    number = jnp.arange(len(x) // TILE_M + len(group_sizes))
    groups = jnp.sum(number[:, None] >= jnp.cumsum(tiles)[:-1], 1)
    ends = jnp.cumsum(group_sizes)[groups]
    begins = ends - group_sizes[groups] + (number - (jnp.cumsum(tiles) - tiles)[groups]) * TILE_M

    def kernel(x: Any, weights: Any, groups: Any, begins: Any, ends: Any, y: Any) -> None:
        group, begin, end = (array[pl.program_id(1)] for array in (groups, begins, ends))
        rows, valid = _tile_of_rows(begin, end, TILE_M, x.shape[0])
        columns = pl.ds(pl.program_id(0) * tile_n, tile_n)

        def add_tile(part: jax.Array, acc: jax.Array) -> jax.Array:
            inner = pl.ds(part * TILE_K, TILE_K)
            matrix = (
                weights[group, columns, inner].T if transposed else weights[group, inner, columns]
            )
            return acc + triton.dot(x[rows, inner], matrix)

        @pl.when(begin < end)
        def _() -> None:
            acc = jax.lax.fori_loop(0, x.shape[1] // TILE_K, add_tile, jnp.zeros((TILE_M, tile_n)))
            mask = jnp.broadcast_to(valid, acc.shape)
            triton.store(y.at[rows, columns], acc.astype(y.dtype), mask=mask)

    y = pl.pallas_call(
        kernel,
        jax.ShapeDtypeStruct((len(x), width), x.dtype),
        grid=(width // tile_n, len(number)),  # columns vary fastest, so the rows stay in L2
        **_options("grouped_matmul", interpret),
    )(x, weights, groups, begins, ends)
    return jnp.where(jnp.arange(len(x))[:, None] < group_sizes.sum(), y, 0)


def _tile_of_rows(begin: jax.Array, end: jax.Array, size: int, length: int) -> Any:
    """Returns a tile that stays in bounds, and which of its rows lie from `begin` to `end`."""
    start = jnp.minimum(begin, length - size)
    rows = (start + jnp.arange(size))[:, None]
    return pl.ds(start, size), (begin <= rows) & (rows < end)


def _tile_width(length: int) -> int:
    return TILE_K if length % TILE_M else TILE_M


def _options(name: str, interpret: bool) -> dict[str, Any]:
    tuning = triton.CompilerParams(num_warps=8, num_stages=2)
    return {"name": name, "interpret": interpret, "compiler_params": tuning}
