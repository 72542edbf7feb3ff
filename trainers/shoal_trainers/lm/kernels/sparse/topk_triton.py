"""Top-k as a Pallas Triton kernel: a radix select over the keys in each query's range."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton

from shoal_trainers.lm.kernels.mask import KeyRange
from shoal_trainers.lm.kernels.sparse.topk import RADIX_BITS

_MOST_TILE_KEYS = 512
_LOWEST = -(2**31)


def radix_topk(scores: jax.Array, key_range: KeyRange, topk: int, interpret: bool) -> jax.Array:
    """Returns what `highest_indices` does. The number of keys must be a multiple of 64."""
    batch, num_queries, num_keys = scores.shape
    counts = jnp.minimum(topk, key_range.last - key_range.first + 1)

    def per_query(width: int) -> pl.BlockSpec:
        return pl.BlockSpec((None, None, width), lambda t, b: (b, t, 0))

    indices = pl.pallas_call(
        partial(_kernel, math.gcd(num_keys, _MOST_TILE_KEYS)),
        jax.ShapeDtypeStruct((batch, num_queries, topk + 1), jnp.int32),
        grid=(num_queries, batch),
        in_specs=[per_query(num_keys), *[per_query(1)] * 3],
        out_specs=per_query(topk + 1),
        compiler_params=triton.CompilerParams(num_warps=4, num_stages=2),
        interpret=interpret,
        name="radix_topk",
    )(scores, *(array[..., None] for array in (*key_range, counts)))
    return jnp.where(jnp.arange(topk) < counts[..., None], indices[..., :topk], -1)


def _kernel(size: int, scores: Any, first: Any, last: Any, count: Any, indices: Any) -> None:
    first, last, count = first[0], last[0], count[0]

    def loop_over_tiles(body: Any, init: Any) -> Any:
        def on_tile(tile: jax.Array, carry: Any) -> Any:
            keys = tile * size + jnp.arange(size)
            ordered = _ordered(scores[pl.ds(tile * size, size)])
            return body(keys, jnp.where((first <= keys) & (keys <= last), ordered, _LOWEST), carry)

        begin, end = jax.lax.div(first, size), jax.lax.div(last, size) + 1
        return jax.lax.fori_loop(begin, end, on_tile, init)

    def find_digit(step: jax.Array, found: Any) -> Any:
        """Raises the threshold as far as `count` keys reach it, and counts the keys above it."""
        digits = jnp.arange(1 << RADIX_BITS) << (32 - RADIX_BITS * (step + 1))
        candidates = found[0] + digits  # the first digit overflows, on purpose
        reached = loop_over_tiles(
            lambda _, ordered, n: n + (ordered[None] >= candidates[:, None]).astype(jnp.int32),
            jnp.zeros((len(candidates), size), jnp.int32),
        ).sum(1)
        enough = reached >= count
        threshold = jnp.where(enough, candidates, _LOWEST).max()
        return threshold, jnp.where(enough, found[1], reached).max()

    init = jnp.int32(_LOWEST), jnp.int32(0)
    threshold, above = jax.lax.fori_loop(0, 32 // RADIX_BITS, find_digit, init)

    def write_tile(keys: jax.Array, ordered: jax.Array, carry: Any) -> Any:
        written, ties_left = carry
        tied = (ordered == threshold).astype(jnp.int32)
        selected = (ordered > threshold) | (tied > 0) & (jnp.cumsum(tied) <= ties_left)
        places = written + jnp.cumsum(selected.astype(jnp.int32)) - 1
        # Interpret mode writes the masked lanes back, so they point at a spare slot.
        places = jnp.where(selected, places, indices.shape[0] - 1)
        triton.store(indices.at[places], keys, mask=selected)
        return written + selected.astype(jnp.int32).sum(), ties_left - tied.sum()

    loop_over_tiles(write_tile, (jnp.int32(0), count - above))


def _ordered(scores: jax.Array) -> jax.Array:
    """Returns integers that sort like the floats. Even a NaN's is above `_LOWEST`."""
    bits = jax.lax.bitcast_convert_type(scores, jnp.int32)
    return jnp.maximum(jnp.where(bits < 0, bits ^ (2**31 - 1), bits), _LOWEST + 1)
