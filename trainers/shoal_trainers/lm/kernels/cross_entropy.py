"""The output head fused with cross-entropy, so that logits exist for one chunk at a time."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from shoal_trainers.lm.kernels.fused_loss import fused_loss
from shoal_trainers.lm.kernels.tiles import dot, from_blocks, to_blocks
from shoal_trainers.lm.kernels.trace_cache import cached_trace


def cross_entropy(
    x: jax.Array,  # [batch, token, hidden]
    head: jax.Array,  # [vocabulary, hidden]
    targets: jax.Array,
    loss_mask: jax.Array,
    chunk_size: int,
) -> jax.Array:
    """Sums the negative log-likelihood of the targets where `loss_mask` is true."""
    return cross_entropy_and_z_loss(x, head, targets, loss_mask, chunk_size, (1.0, 0.0))[0]


def cross_entropy_and_z_loss(
    x: jax.Array,
    head: jax.Array,
    targets: jax.Array,
    loss_mask: jax.Array,
    chunk_size: int,
    weights: tuple[float, float],
) -> jax.Array:
    """Returns that sum, and the sum of `logsumexp(logits) ** 2` over the same tokens.

    One gradient is computed, so the caller's loss must weigh the two in the ratio of `weights`.
    """
    x, targets, loss_mask = (a.reshape(1, -1, *a.shape[2:]) for a in (x, targets, loss_mask))
    loss_and_grad = partial(_loss_and_grad, min(chunk_size, x.shape[1]), weights)
    weighted, sums = fused_loss(loss_and_grad, (x, head), (targets, loss_mask))
    zero_with_gradient = weighted - jax.lax.stop_gradient(weighted)
    return sums + zero_with_gradient * jnp.array(weights) / (weights[0] ** 2 + weights[1] ** 2)


@cached_trace("chunk_size", "weights")
def _loss_and_grad(
    chunk_size: int, weights: tuple[float, float], operands: Any, constants: Any
) -> tuple[Any, Any]:
    (x, head), (lm_weight, z_weight) = operands, weights

    def add_chunk(totals: Any, chunk: Any) -> Any:
        (sums, d_head), (x, targets, loss_mask) = totals, chunk
        logits = dot("td,vd->tv", x, head)
        highest = logits.max(-1)
        exp_logits = jnp.exp(logits - highest[:, None])
        sum_exp = exp_logits.sum(-1)
        target_logits = jnp.take_along_axis(logits, targets[:, None], -1)[:, 0]
        nll, lse = jnp.log(sum_exp) + (highest - target_logits), jnp.log(sum_exp) + highest
        scale = (lm_weight + 2 * z_weight * lse if z_weight else lm_weight) / sum_exp
        one_hot = targets[:, None] == jnp.arange(len(head))
        d_logits = exp_logits * scale[:, None] - lm_weight * one_hot
        d_logits = jnp.where(loss_mask[:, None], d_logits, 0)
        sums += jnp.stack([nll, lse**2]).sum(-1, where=loss_mask)
        return (sums, d_head + dot("tv,td->vd", d_logits, x)), dot("tv,vd->td", d_logits, head)

    # The chunks have no batch axis, since XLA's CPU backend is slower with one of length 1.
    chunks = [to_blocks(array, chunk_size)[:, 0] for array in (x, *constants)]
    (sums, d_head), dx = jax.lax.scan(add_chunk, (jnp.zeros(2), jnp.zeros(head.shape)), chunks)
    weighted = lm_weight * sums[0] + z_weight * sums[1]
    return (weighted, sums), (from_blocks(dx[:, None], x.shape[1]), d_head)
