"""The indexer's scores, and each query's top-k keys by them. Ties go to the lower place.

Dimensions: b row, t query, s key, j indexer head, d head size.
"""

import math
from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from shoal_trainers.lm.kernels.tiles import WORD, Sight, Span, dot, in_blocks, scan_queries
from shoal_trainers.lm.remat import kept


class Index(NamedTuple):
    """The indexer's projections."""

    queries: jax.Array  # [b, t, j, d]
    weights: jax.Array  # [b, t, j]
    keys: jax.Array  # [b, s, d]; or [b, t, s, d], with each query's own

    def scores(self) -> jax.Array:
        # A product, since XLA's CPU backend fuses a plain sum into a far slower kernel for one row.
        return jnp.einsum("btj,btjs->bts", self.weights, self._matches(), precision="highest")

    def gradient(self, d_scores: jax.Array) -> "Index":
        """By hand, since autodiff's would transpose the largest array."""
        matches, shared = self._matches(), self.keys.ndim == 3
        d_matches = jnp.where(matches > 0, self.weights[..., None] * d_scores[:, :, None], 0)
        d_matches = d_matches.astype(self.keys.dtype)
        return Index(
            dot("btjs,bsd->btjd" if shared else "btjs,btsd->btjd", d_matches, self.keys),
            jnp.einsum("btjs,bts->btj", matches, d_scores, precision="highest"),
            dot("btjd,btjs->bds", self.queries, d_matches).mT
            if shared
            else dot("btjs,btjd->btsd", d_matches, self.queries),
        )

    def _matches(self) -> jax.Array:
        keys = "bsd" if self.keys.ndim == 3 else "btsd"
        return jax.nn.relu(dot(f"btjd,{keys}->btjs", self.queries, self.keys))


def choose_places(index: Index, span: Span, topk: int, size: int) -> jax.Array:
    """[b, t, topk] in rising order, then -1 where a query sees too few keys."""

    def places(scores: jax.Array) -> jax.Array:
        counts = _running_count(_best(scores, topk)).astype(jnp.int32).reshape(-1, scores.shape[-1])
        found = jax.lax.platform_dependent(
            counts, jnp.arange(topk) + 1, cpu=_by_bisection, default=places_by_blocks
        )
        return jnp.where(found < scores.shape[-1], found, -1).reshape(*scores.shape[:2], topk)

    return _from_scores(places, index, span, size)


def choose_bits(index: Index, span: Span, topk: int, size: int) -> jax.Array:
    """The same choice as a `Sight`'s bits."""
    return _from_scores(lambda scores: _packed(_best(scores, topk), size), index, span, size)


def places_by_blocks(counts: jax.Array, wanted: jax.Array) -> jax.Array:
    """`searchsorted` in each row, by gathering whole blocks: a TPU is slow to gather scalars."""
    rows, size = len(counts), math.gcd(counts.shape[1], 128)
    blocks = counts.reshape(rows, -1, size)
    block = jnp.sum(blocks[:, None, :-1, -1] < wanted[:, None], -1)
    inside = blocks.reshape(-1, size)[block + blocks.shape[1] * jnp.arange(rows)[:, None]]
    return block * size + jnp.sum(inside < wanted[:, None], -1)


def _by_bisection(counts: jax.Array, wanted: jax.Array) -> jax.Array:
    return jax.vmap(jnp.searchsorted, (0, None))(counts, wanted)


def _best(scores: jax.Array, topk: int) -> jax.Array:
    """A mask. Finding the k-th highest score bit by bit is several times faster than `top_k`."""
    bits = jax.lax.bitcast_convert_type(scores.reshape(-1, scores.shape[-1]), jnp.uint32)
    sign = jnp.uint32(1 << 31)
    ranks = jnp.where(bits >= sign, ~bits, bits | sign)  # in the order of the floats

    # The CPU stores what it sums, so parts are added first. It sums integers slowly.
    parts = jnp.split(ranks, math.gcd(ranks.shape[-1], 16), -1)

    def reaching(bar: jax.Array) -> jax.Array:
        counts = reduce(jnp.add, [(part >= bar).astype(jnp.int32) for part in parts])
        return counts.astype(jnp.float32).sum(-1, keepdims=True)

    def try_bit(step: jax.Array, bar: jax.Array) -> jax.Array:
        higher = bar | sign >> step.astype(jnp.uint32)
        return jnp.where(reaching(higher) >= topk, higher, bar)

    bar = jax.lax.fori_loop(0, 32, try_bit, jnp.zeros((len(ranks), 1), jnp.uint32))
    tied = ranks == bar
    chosen = (ranks > bar) | tied & (_running_count(tied) <= topk - reaching(bar + 1))
    return chosen.reshape(scores.shape) & (scores > -jnp.inf)


def _running_count(flags: jax.Array) -> jax.Array:
    """`cumsum`, with most of the work in a product, which is faster."""
    size = math.gcd(flags.shape[-1], 32)
    within = flags.reshape(-1, size).astype(jnp.float32) @ jnp.tri(size).T
    within = within.reshape(*flags.shape[:-1], -1, size)
    totals = within[..., -1]
    return (within + (jnp.cumsum(totals, -1) - totals)[..., None]).reshape(flags.shape)


def _from_scores(
    choose: Callable[[jax.Array], jax.Array], index: Index, span: Span, size: int
) -> jax.Array:
    """`choose` gets a chunk's scores, [b, t, s], with minus infinity for keys out of sight."""
    index = jax.lax.stop_gradient(index)
    keys = in_blocks(index.keys, size)

    def of_chunk(_: None, chunk: Any) -> Any:
        queries, weights, sight = chunk

        def fill(block: jax.Array, scores: jax.Array) -> jax.Array:
            tile = Index(queries, weights, keys[block]).scores()
            tile = jnp.where(tile == 0, 0.0, tile)  # 0.0 and -0.0 are a tie
            tile = jnp.where(sight.of_block(block, size), tile, -jnp.inf)
            return jax.lax.dynamic_update_slice_in_dim(scores, tile, block * size, 2)

        unseen = jnp.full((*weights.shape[:2], len(keys) * size), -jnp.inf)
        return None, choose(sight.over_blocks(fill, unseen, size))

    _, chosen = scan_queries(of_chunk, None, (index.queries, index.weights, Sight(span)), size)
    return kept("attention", chosen)


def _packed(flags: jax.Array, size: int) -> jax.Array:
    blocks = flags.reshape(*flags.shape[:2], -1, size).astype(jnp.uint32)
    words = jnp.split(blocks, [*range(WORD, blocks.shape[2], WORD)], 2)
    shifts = jnp.arange(WORD, dtype=jnp.uint32)[:, None]
    return jnp.stack([(word << shifts[: word.shape[2]]).sum(2) for word in words], 2)
