"""The indexer's scores as one Pallas Triton kernel, so that no head's scores reach GPU memory."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton

from shoal_trainers.lm.kernels.mask import KeyRange
from shoal_trainers.lm.kernels.sparse.scores import IndexerProjections

_TILE_QUERIES, _MOST_TILE_KEYS = 64, 256


def fused_scores(indexer: IndexerProjections, key_range: KeyRange, interpret: bool) -> jax.Array:
    """Returns what `tiled_scores` does. The numbers of queries and keys must be multiples of 64."""
    (batch, num_queries, heads, head_dim), num_keys = indexer.queries.shape, indexer.keys.shape[1]
    width, tile_keys = max(16, pl.next_power_of_2(head_dim)), math.gcd(num_keys, _MOST_TILE_KEYS)

    def widened(array: jax.Array) -> jax.Array:
        return jnp.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, width - head_dim)])

    per_query = pl.BlockSpec((None, _TILE_QUERIES), lambda t, s, b: (b, t))
    return pl.pallas_call(
        _kernel,
        jax.ShapeDtypeStruct((batch, num_queries, num_keys), jnp.float32),
        grid=(num_queries // _TILE_QUERIES, num_keys // tile_keys, batch),
        in_specs=[
            pl.BlockSpec((None, heads, _TILE_QUERIES, width), lambda t, s, b: (b, 0, t, 0)),
            pl.BlockSpec((None, heads, _TILE_QUERIES), lambda t, s, b: (b, 0, t)),
            pl.BlockSpec((None, tile_keys, width), lambda t, s, b: (b, s, 0)),
            per_query,
            per_query,
        ],
        out_specs=pl.BlockSpec((None, _TILE_QUERIES, tile_keys), lambda t, s, b: (b, t, s)),
        compiler_params=triton.CompilerParams(num_warps=8, num_stages=2),
        interpret=interpret,
        name="indexer_scores",
    )(
        widened(indexer.queries.swapaxes(1, 2)),
        indexer.weights.swapaxes(1, 2),
        widened(indexer.keys),
        *key_range,
    )


def _kernel(queries: Any, weights: Any, keys: Any, first: Any, last: Any, scores: Any) -> None:
    keys, first, last = keys[...], first[...], last[...]
    begin = pl.program_id(1) * len(keys)

    def add_head(head: jax.Array, total: jax.Array) -> jax.Array:
        return total + weights[head][:, None] * jnp.maximum(triton.dot(queries[head], keys.T), 0)

    in_range = (first.min() < begin + len(keys)) & (begin <= last.max())
    heads = in_range.astype(jnp.int32) * queries.shape[0]
    total = jax.lax.fori_loop(0, heads, add_head, jnp.zeros(scores.shape))  # so never -0.0
    index = (begin + jnp.arange(len(keys)))[None]
    scores[...] = jnp.where((first[:, None] <= index) & (index <= last[:, None]), total, -jnp.inf)
