"""Selects each query's top-k keys by the indexer's scores. Ties go to the earlier key.

Dimensions: b batch, t query, s key.
"""

import math
from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from shoal_trainers.lm.kernels.mask import WORD_BITS, KeyRange
from shoal_trainers.lm.kernels.sparse.scores import IndexerProjections, tiled_scores
from shoal_trainers.lm.kernels.tiles import scan_queries
from shoal_trainers.lm.kernels.trace_cache import cached_trace
from shoal_trainers.lm.remat import checkpoint_name

Score = Callable[[IndexerProjections, KeyRange, int], jax.Array]  # like `tiled_scores`
Highest = Callable[[jax.Array, KeyRange, int], jax.Array]  # like `highest_indices`
PASSES_OVER_SCORES = 32 + 12  # one for each bit, and those that make and use the selection
RADIX_BITS = 4  # the GPU's kernel finds this many bits in each pass
RADIX_PASSES = 32 // RADIX_BITS + 1  # the last one writes the indices


class TopK(NamedTuple):
    """An indexer's outputs, and the keys that they select, in the form that attention will use.

    With neither form, every key is selected.
    """

    indexer: IndexerProjections
    indices: jax.Array | None = None
    bitmask: jax.Array | None = None


def highest_indices(scores: jax.Array, _: KeyRange, topk: int) -> jax.Array:
    """Returns the indices of the highest finite scores, in the form of `topk_indices`."""
    counts = _cumsum(_topk_mask(scores, topk)).astype(jnp.int32).reshape(-1, scores.shape[-1])
    found = jax.lax.platform_dependent(
        counts, jnp.arange(topk) + 1, cpu=_searchsorted, default=blocked_searchsorted
    )
    return jnp.where(found < scores.shape[-1], found, -1).reshape(*scores.shape[:2], topk)


@cached_trace("topk", "tile_size", "score", "highest")
def topk_indices(
    indexer: IndexerProjections,
    key_range: KeyRange,
    topk: int,
    tile_size: int,
    score: Score = tiled_scores,
    highest: Highest = highest_indices,
) -> jax.Array:
    """Returns ascending key indices [b, t, topk], padded with -1 where a query has too few keys."""

    def indices(scores: jax.Array, key_range: KeyRange) -> jax.Array:
        return highest(scores, key_range, topk)

    return _select(indices, score, indexer, key_range, tile_size)


@cached_trace("topk", "tile_size", "score")
def topk_bitmask(
    indexer: IndexerProjections,
    key_range: KeyRange,
    topk: int,
    tile_size: int,
    score: Score = tiled_scores,
) -> jax.Array:
    """Returns the same keys as `topk_indices`, as the bitmask of an `AttentionMask`."""

    def bitmask(scores: jax.Array, _: KeyRange) -> jax.Array:
        return _pack_bits(_topk_mask(scores, topk), tile_size)

    return _select(bitmask, score, indexer, key_range, tile_size)


def blocked_searchsorted(counts: jax.Array, targets: jax.Array) -> jax.Array:
    """Searches each row by gathering whole blocks, since a TPU is slow to gather scalars."""
    rows, size = len(counts), math.gcd(counts.shape[1], 128)
    blocks = counts.reshape(rows, -1, size)
    block = jnp.sum(blocks[:, None, :-1, -1] < targets[:, None], -1)
    in_block = blocks.reshape(-1, size)[block + blocks.shape[1] * jnp.arange(rows)[:, None]]
    return block * size + jnp.sum(in_block < targets[:, None], -1)


def _searchsorted(counts: jax.Array, targets: jax.Array) -> jax.Array:
    return jax.vmap(jnp.searchsorted, (0, None))(counts, targets)


def _topk_mask(scores: jax.Array, topk: int) -> jax.Array:
    """Finds the k-th highest score by radix select, which is several times faster than `top_k`."""
    bits = jax.lax.bitcast_convert_type(scores.reshape(-1, scores.shape[-1]), jnp.uint32)
    sign = jnp.uint32(1 << 31)
    ordered = jnp.where(bits >= sign, ~bits, bits | sign)  # these integers sort like the floats

    # XLA's CPU backend materialises what it reduces, and reduces integers slowly.
    parts = jnp.split(ordered, math.gcd(ordered.shape[-1], 16), -1)

    def count_at_least(threshold: jax.Array) -> jax.Array:
        counts = reduce(jnp.add, [(part >= threshold).astype(jnp.int32) for part in parts])
        return counts.astype(jnp.float32).sum(-1, keepdims=True)

    def try_bit(step: jax.Array, threshold: jax.Array) -> jax.Array:
        higher = threshold | sign >> step.astype(jnp.uint32)
        return jnp.where(count_at_least(higher) >= topk, higher, threshold)

    threshold = jax.lax.fori_loop(0, 32, try_bit, jnp.zeros((len(ordered), 1), jnp.uint32))
    tied, above = ordered == threshold, ordered > threshold
    selected = above | tied & (_cumsum(tied) <= topk - count_at_least(threshold + 1))
    return selected.reshape(scores.shape) & (scores > -jnp.inf)


def _cumsum(flags: jax.Array) -> jax.Array:
    """Counts flags along the last axis. A matmul does most of the work, which is faster."""
    size = math.gcd(flags.shape[-1], 32)
    within = flags.reshape(-1, size).astype(jnp.float32) @ jnp.tri(size).T
    within = within.reshape(*flags.shape[:-1], -1, size)
    totals = within[..., -1]
    return (within + (jnp.cumsum(totals, -1) - totals)[..., None]).reshape(flags.shape)


def _select(
    select: Callable[[jax.Array, KeyRange], jax.Array],
    score: Score,
    indexer: IndexerProjections,
    key_range: KeyRange,
    tile_size: int,
) -> jax.Array:
    """Calls `select` on each chunk's scores [b, t, s], which are -inf for keys out of range."""
    indexer = jax.lax.stop_gradient(indexer)
    keys = jnp.pad(indexer.keys, [(0, 0), (0, -indexer.keys.shape[1] % tile_size), (0, 0)])

    def of_chunk(_: None, chunk: Any) -> Any:
        queries, weights, key_range = chunk
        scores = score(IndexerProjections(queries, weights, keys), key_range, tile_size)
        return None, select(scores, key_range)

    per_query = indexer.queries, indexer.weights, key_range
    return checkpoint_name(scan_queries(of_chunk, None, per_query, tile_size)[1], "topk")


def _pack_bits(flags: jax.Array, size: int) -> jax.Array:
    blocks = flags.reshape(*flags.shape[:2], -1, size).astype(jnp.uint32)
    words = jnp.split(blocks, [*range(WORD_BITS, blocks.shape[2], WORD_BITS)], 2)
    shifts = jnp.arange(WORD_BITS, dtype=jnp.uint32)[:, None]
    return jnp.stack([(word << shifts[: word.shape[2]]).sum(2) for word in words], 2)
