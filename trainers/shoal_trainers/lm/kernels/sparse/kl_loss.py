"""The indexer's loss, KL(attention averaged over heads || softmax of the indexer's scores).

Attention is the teacher and the indexer is the student, so only the indexer gets a gradient. Each
function returns one sum for each sequence, over its queries that `token_mask` keeps.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.scipy.special import xlogy

from shoal_trainers.lm.kernels.attention.flash_xla import by_kv_head, kv_blocks, tile_logits
from shoal_trainers.lm.kernels.fused_loss import fused_loss
from shoal_trainers.lm.kernels.mask import MASK_VALUE, AttentionMask
from shoal_trainers.lm.kernels.sparse.attention import gather, scatter_add
from shoal_trainers.lm.kernels.sparse.scores import IndexerProjections
from shoal_trainers.lm.kernels.tiles import add_to_block, from_blocks, scan_queries, to_blocks
from shoal_trainers.lm.kernels.trace_cache import cached_trace

Pmean = Callable[[jax.Array], jax.Array]


def masked_kl_loss(
    student: IndexerProjections,
    teacher: tuple[jax.Array, jax.Array, jax.Array],  # attention's q, k and lse
    mask: AttentionMask,
    token_mask: jax.Array,
    pmean_over_heads: Pmean,  # across the devices that hold the other attention heads
    tile_size: int,
) -> jax.Array:
    """Computes the loss over the keys in `mask`, recomputing attention's probabilities by tile."""
    loss_and_grad = partial(_masked, pmean_over_heads, tile_size)
    return fused_loss(loss_and_grad, student, (*teacher, mask, token_mask))


def gathered_kl_loss(
    student: IndexerProjections,
    target: jax.Array,  # attention's probabilities, [batch, query, top-k]
    indices: jax.Array,
    token_mask: jax.Array,
    chunk_size: int,
) -> jax.Array:
    """Computes the loss over each query's gathered top-k keys."""
    return fused_loss(partial(_gathered, chunk_size), student, (target, indices, token_mask))


@cached_trace("pmean_over_heads", "size")
def _masked(
    pmean_over_heads: Pmean, size: int, student: IndexerProjections, constants: Any
) -> tuple[jax.Array, IndexerProjections]:
    q, k, lse, mask, token_mask = constants
    keys, student_keys = kv_blocks(k, size), to_blocks(student.keys, size)

    def add_chunk(totals: Any, chunk: Any) -> Any:
        (queries, weights), q, lse, mask, token_mask = chunk
        q, lse = by_kv_head(q, k.shape[2]), by_kv_head(lse, k.shape[2])

        def first_pass(block: jax.Array, carry: Any) -> Any:
            student_lse, targets = carry
            allowed = mask.of_block(block, size) & token_mask[..., None]
            scores = IndexerProjections(queries, weights, student_keys[block]).scores()
            scores = jnp.where(allowed, scores, MASK_VALUE)
            p = jnp.exp(tile_logits(q, keys[block], allowed) - lse[..., None])
            targets = jax.lax.dynamic_update_index_in_dim(targets, p.mean((1, 2)), block, 0)
            return jnp.logaddexp(student_lse, jax.nn.logsumexp(scores, -1)), targets

        shape = token_mask.shape
        init = jnp.full(shape, MASK_VALUE), jnp.zeros((len(keys), *shape, size))
        student_lse, targets = mask.loop_over_blocks(first_pass, init, size)
        targets = pmean_over_heads(targets)  # outside the loop, whose trip count varies by device

        def second_pass(block: jax.Array, totals: Any) -> Any:
            loss, d_keys, d_per_query = totals
            allowed = mask.of_block(block, size) & token_mask[..., None]
            tile = IndexerProjections(queries, weights, student_keys[block])
            kl, d_scores = _kl_and_grad(targets[block], tile.scores(), student_lse, allowed)
            *d_tile, d_block = tile.vjp(d_scores)
            d_per_query = jax.tree.map(jnp.add, d_per_query, d_tile)
            return loss + kl, add_to_block(d_keys, block, d_block), d_per_query

        zeros = [jnp.zeros(queries.shape), jnp.zeros(weights.shape)]
        *totals, d_per_query = mask.loop_over_blocks(second_pass, (*totals, zeros), size)
        return totals, d_per_query

    init = [jnp.zeros(len(token_mask)), jnp.zeros(student_keys.shape)]
    per_query = (student.queries, student.weights), q, lse, mask, token_mask
    (loss, d_keys), (d_queries, d_weights) = scan_queries(add_chunk, init, per_query, size)
    return loss, IndexerProjections(d_queries, d_weights, from_blocks(d_keys, k.shape[1]))


@cached_trace("size")
def _gathered(
    size: int, student: IndexerProjections, constants: Any
) -> tuple[jax.Array, IndexerProjections]:
    def add_chunk(totals: Any, chunk: Any) -> Any:
        (loss, d_keys), (queries, weights, target, indices, token_mask) = totals, chunk
        allowed = (indices >= 0) & token_mask[..., None]
        tile = IndexerProjections(queries, weights, gather(student.keys, indices))
        scores = tile.scores()
        student_lse = jax.nn.logsumexp(jnp.where(allowed, scores, MASK_VALUE), -1)
        kl, d_scores = _kl_and_grad(jnp.where(allowed, target, 0), scores, student_lse, allowed)
        *d_per_query, d_gathered = tile.vjp(d_scores)
        return (loss + kl, scatter_add(d_keys, indices, d_gathered)), d_per_query

    init = jnp.zeros(len(student.keys)), jnp.zeros(student.keys.shape)
    per_query = student.queries, student.weights, *constants
    (loss, d_keys), (d_queries, d_weights) = scan_queries(add_chunk, init, per_query, size)
    return loss, IndexerProjections(d_queries, d_weights, d_keys)


def _kl_and_grad(
    target: jax.Array, scores: jax.Array, lse: jax.Array, allowed: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Returns these keys' terms of each sequence's loss, and the gradient of their scores."""
    log_probs = jnp.where(allowed, scores - lse[..., None], 0)
    loss = jnp.sum(xlogy(target, target) - target * log_probs, (1, 2))
    return loss, jnp.where(allowed, jnp.exp(log_probs), 0) - target
