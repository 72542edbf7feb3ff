"""The indexer's scores, and each query's top-k keys by them. Ties go to the lower place.

Dimensions: b row, t query, s key, j indexer head, d head size.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from shoal_trainers.moe.kernels.tiles import WORD, Sight, Span, dot, in_blocks, scan_queries


class Index(NamedTuple):
    """The indexer's projections."""

    queries: jax.Array  # [b, t, j, d]
    weights: jax.Array  # [b, t, j]
    keys: jax.Array  # [b, s, d]; or [b, t, s, d], with each query's own

    def scores(self) -> jax.Array:
        keys = "bsd" if self.keys.ndim == 3 else "btsd"
        products = dot(f"btjd,{keys}->btjs", self.queries, self.keys)
        # A product, since XLA's CPU backend fuses a plain sum into a far slower kernel for one row.
        return jnp.einsum("btj,btjs->bts", self.weights, jax.nn.relu(products), precision="highest")


def choose_places(index: Index, span: Span, topk: int, size: int) -> jax.Array:
    """[b, t, topk], with -1 where a query sees too few keys."""

    def places(scores: jax.Array) -> jax.Array:
        best, places = jax.lax.top_k(scores, topk)
        return jnp.where(best == -jnp.inf, -1, places)

    return _from_scores(places, index, span, size)


def choose_bits(index: Index, span: Span, topk: int, size: int) -> jax.Array:
    """The same choice as a `Sight`'s bits."""

    def bits(scores: jax.Array) -> jax.Array:
        # Reductions: given slices of top_k's outputs, XLA's CPU backend sorts whole rows.
        best, places = jax.lax.top_k(scores, topk)
        bar = best.min(-1, keepdims=True)
        last = jnp.where(best == bar, places, 0).max(-1, keepdims=True)
        chosen = (scores > bar) | (scores == bar) & (jnp.arange(scores.shape[-1]) <= last)
        return _packed(chosen & (scores > -jnp.inf), size)

    return _from_scores(bits, index, span, size)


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

    return scan_queries(of_chunk, None, (index.queries, index.weights, Sight(span)), size)[1]


def _packed(flags: jax.Array, size: int) -> jax.Array:
    blocks = flags.reshape(*flags.shape[:2], -1, size).astype(jnp.uint32)
    words = jnp.split(blocks, [*range(WORD, blocks.shape[2], WORD)], 2)
    shifts = jnp.arange(WORD, dtype=jnp.uint32)[:, None]
    return jnp.stack([(word << shifts[: word.shape[2]]).sum(2) for word in words], 2)
