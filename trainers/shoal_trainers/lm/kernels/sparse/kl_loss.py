"""The indexer's loss, KL(mean attention || softmax of its scores), summed over each row's queries.

Only the indexer has a gradient. `heads` are the devices that have the other attention heads.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.scipy.special import xlogy

from shoal_trainers.lm.kernels.attention.flash_xla import by_key_head, key_blocks, tile_logits
from shoal_trainers.lm.kernels.fused_loss import eagerly
from shoal_trainers.lm.kernels.sparse.attention import gather, scatter_add
from shoal_trainers.lm.kernels.sparse.topk import Index
from shoal_trainers.lm.kernels.tiles import (
    NEVER,
    Sight,
    add_to_block,
    from_blocks,
    in_blocks,
    scan_queries,
)
from shoal_trainers.lm.parallel.collectives import Group


def blocked_divergence(
    index: Index,
    attention: tuple[jax.Array, jax.Array, jax.Array],  # its queries, keys and log sums
    sight: Sight,
    real: jax.Array,
    heads: Group,
    size: int,
) -> jax.Array:
    return eagerly(partial(_blocked, heads, size), index, (*attention, sight, real))


def gathered_divergence(
    index: Index, target: jax.Array, chosen: jax.Array, real: jax.Array, size: int
) -> jax.Array:
    return eagerly(partial(_gathered, size), index, (target, chosen, real))


def _blocked(heads: Group, size: int, index: Index, constants: Any) -> tuple[jax.Array, Index]:
    q, k, log_total, sight, real = constants
    keys, index_keys = key_blocks(k, size), in_blocks(index.keys, size)

    def add_chunk(totals: Any, chunk: Any) -> Any:
        asked, q, log_total, sight, real = chunk
        q, log_total = by_key_head(q, k.shape[2]), by_key_head(log_total, k.shape[2])

        def survey(block: jax.Array, found: Any) -> Any:
            (log_sum, targets), allowed = found, sight.of_block(block, size) & real[..., None]
            scores = jnp.where(allowed, _with_keys(asked, index_keys[block]).scores(), NEVER)
            p = jnp.exp(tile_logits(q, keys[block], allowed) - log_total[..., None])
            targets = jax.lax.dynamic_update_index_in_dim(targets, p.mean((1, 2)), block, 0)
            return jnp.logaddexp(log_sum, jax.nn.logsumexp(scores, -1)), targets

        start = jnp.full(real.shape, NEVER), jnp.zeros((len(keys), *real.shape, size))
        log_sum, targets = sight.over_blocks(survey, start, size)
        targets = heads.mean(targets)  # not in the loop, whose length differs between devices

        def add_block(block: jax.Array, totals: Any) -> Any:
            loss, d_keys, d_asked = totals
            allowed = sight.of_block(block, size) & real[..., None]
            tile = _with_keys(asked, index_keys[block])
            part, d_scores = _terms(targets[block], tile.scores(), log_sum, allowed)
            *d_part, d_block = tile.gradient(d_scores)
            d_asked = jax.tree.map(jnp.add, d_asked, d_part)
            return loss + part, add_to_block(d_keys, block, d_block), d_asked

        zeros = [jnp.zeros(array.shape) for array in asked]
        *totals, d_asked = sight.over_blocks(add_block, (*totals, zeros), size)
        return totals, d_asked

    start = [jnp.zeros(len(real)), jnp.zeros(index_keys.shape)]
    per_query = index[:2], q, log_total, sight, real
    (loss, d_keys), (d_queries, d_weights) = scan_queries(add_chunk, start, per_query, size)
    return loss, Index(d_queries, d_weights, from_blocks(d_keys, k.shape[1]))


def _gathered(size: int, index: Index, constants: Any) -> tuple[jax.Array, Index]:
    def add_chunk(totals: Any, chunk: Any) -> Any:
        (loss, d_keys), (asked, target, chosen, real) = totals, chunk
        allowed = (chosen >= 0) & real[..., None]
        scores = (tile := _with_keys(asked, gather(index.keys, chosen))).scores()
        log_sum = jax.nn.logsumexp(jnp.where(allowed, scores, NEVER), -1)
        part, d_scores = _terms(jnp.where(allowed, target, 0), scores, log_sum, allowed)
        *d_asked, d_own = tile.gradient(d_scores)
        return (loss + part, scatter_add(d_keys, chosen, d_own)), d_asked

    start = jnp.zeros(len(index.keys)), jnp.zeros(index.keys.shape)
    per_query = index[:2], *constants
    (loss, d_keys), (d_queries, d_weights) = scan_queries(add_chunk, start, per_query, size)
    return loss, Index(d_queries, d_weights, d_keys)


def _with_keys(asked: tuple[jax.Array, jax.Array], keys: jax.Array) -> Index:
    return Index(*asked, keys)


def _terms(
    target: jax.Array, scores: jax.Array, log_sum: jax.Array, allowed: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """These keys' part of each row's loss, and its gradient for their scores."""
    predicted = jnp.where(allowed, scores - log_sum[..., None], 0)
    loss = jnp.sum(xlogy(target, target) - target * predicted, (1, 2))
    return loss, jnp.where(allowed, jnp.exp(predicted), 0) - target
