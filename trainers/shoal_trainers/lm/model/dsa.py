"""DeepSeek Sparse Attention (DSA): attention over an indexer's top-k keys, and that indexer's loss.

Nothing here depends on how the attention layer makes its queries, keys and values.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp

from shoal_trainers.lm.kernels.attention.max_logits import max_logits
from shoal_trainers.lm.kernels.mask import AttentionMask
from shoal_trainers.lm.kernels.sparse.kl_loss import masked_kl_loss
from shoal_trainers.lm.kernels.sparse.scores import IndexerProjections
from shoal_trainers.lm.kernels.sparse.topk import TopK, topk_bitmask, topk_indices
from shoal_trainers.lm.model.context import Aux, Context


class AttentionOutput(NamedTuple):
    out: jax.Array  # [batch, query, head, head_dim]
    lse: jax.Array  # each softmax's log-sum-exp
    kl_loss: Callable[[IndexerProjections], jax.Array]  # of a student, with this as the teacher
    max_logits: Callable[[], jax.Array]  # [batch, head], by another pass over the keys


@jax.named_scope("topk")
def select_topk(indexer: IndexerProjections, k: int, context: Context, can_gather: bool) -> TopK:
    """Selects the keys for this device's queries, unless nothing will use them."""
    length, kernels = context.token_mask.shape[1], context.kernels
    if k >= length or not (context.sparse or "recall" in context.outputs):
        return TopK(indexer)
    key_range = context.local_shard(context.groups.sequence).key_range
    arguments = indexer, key_range, k, kernels.tile_size(length), kernels.indexer_scores
    if can_gather and kernels.gathers_keys(length, k):
        return TopK(indexer, indices=topk_indices(*arguments, kernels.highest_indices))
    return TopK(indexer, bitmask=topk_bitmask(*arguments))


def attend_with_indexer(
    attend: Callable[[TopK | None], AttentionOutput], topk: TopK | None, context: Context
) -> tuple[jax.Array, Aux]:
    """Attends sparsely or densely, as the stage says, and adds the indexer's loss and recall."""
    result, aux = attend(topk if context.sparse else None), Aux()
    if topk and "topk" in context.outputs:
        aux["topk"] = topk
    if topk and "indexer" in context.outputs:
        with jax.named_scope("indexer_loss"):
            aux["indexer"] = result.kl_loss(topk.indexer)[:, None]
    if topk and "recall" in context.outputs:
        sparse, dense = (result, attend(None)) if context.sparse else (attend(topk), result)
        # Dense attention's mass on the top-k keys is the ratio of the two softmax denominators.
        recall, tensor = jnp.exp(sparse.lse - dense.lse).mean(-1), context.groups.tensor
        aux["recall"] = tensor.reduce_scatter(recall, 1) / tensor.size
    if context.qk_clip:
        aux["max_logit"] = _logits_to_clip(result, context.qk_clip, context)
    return result.out, aux


def masked_attention(
    q: jax.Array, k: jax.Array, v: jax.Array, topk: TopK | None, context: Context
) -> AttentionOutput:
    """Runs causal flash attention, with the keys outside `topk` masked out."""
    groups, tensor, length = context.groups, context.groups.tensor, k.shape[1]
    query_shard, tile_size = context.local_shard(groups.query), context.kernels.tile_size(length)
    mask = AttentionMask(query_shard.key_range)
    if topk and topk.bitmask is not None:
        mask = mask._replace(bitmask=tensor.all_gather(topk.bitmask, 1))
    out, lse = context.kernels.attention(q, k, v, mask)

    def kl_loss(student: IndexerProjections) -> jax.Array:
        queries, weights = tensor.all_gather((student.queries, student.weights), 1)
        student, teacher = student._replace(queries=queries, weights=weights), (q, k, lse)
        token_mask = query_shard.token_mask
        loss = masked_kl_loss(student, teacher, mask, token_mask, tensor.pmean, tile_size)
        return loss / tensor.size  # every device of the group has computed the whole loss

    inputs = *jax.lax.stop_gradient((q, k)), mask, query_shard.token_mask, tile_size
    return AttentionOutput(out, lse, kl_loss, partial(max_logits, *inputs))


def _logits_to_clip(attention: AttentionOutput, threshold: float, context: Context) -> jax.Array:
    """Returns each head's largest logit, or zeros if the heads are all known to be low enough."""
    lse = jax.lax.stop_gradient(attention.lse)  # no logit is above it
    zeros = jnp.zeros((len(lse), lse.shape[2]))
    highest = jax.lax.cond(lse.max() > threshold, attention.max_logits, lambda: zeros)
    return context.groups.tensor.all_gather(highest, 1)
