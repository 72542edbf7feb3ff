"""The output head fused with cross-entropy, so that logits exist for one chunk at a time."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from shoal_trainers.lm.kernels.fused_loss import fused_loss
from shoal_trainers.lm.kernels.tiles import dot, scan_queries
from shoal_trainers.lm.kernels.trace_cache import cached_trace


def cross_entropy(
    x: jax.Array,  # [batch, token, hidden]
    head: jax.Array,  # [vocabulary, hidden]
    targets: jax.Array,
    loss_mask: jax.Array,
    chunk_size: int,
) -> jax.Array:
    """Sums the negative log-likelihood of the targets where `loss_mask` is true."""
    x, targets, loss_mask = (a.reshape(1, -1, *a.shape[2:]) for a in (x, targets, loss_mask))
    return fused_loss(partial(_loss_and_grad, chunk_size), (x, head), (targets, loss_mask))


@cached_trace("chunk_size")
def _loss_and_grad(chunk_size: int, operands: Any, constants: Any) -> tuple[jax.Array, Any]:
    x, head = operands

    def add_chunk(totals: Any, chunk: Any) -> Any:
        (loss, d_head), (x, targets, loss_mask) = totals, chunk
        logits = dot("btd,vd->btv", x, head)
        logits -= logits.max(-1, keepdims=True)
        exp_logits = jnp.exp(logits)
        sum_exp = exp_logits.sum(-1)
        nll = jnp.log(sum_exp) - jnp.take_along_axis(logits, targets[..., None], -1)[..., 0]
        one_hot = targets[..., None] == jnp.arange(len(head))
        d_logits = jnp.where(loss_mask[..., None], exp_logits / sum_exp[..., None] - one_hot, 0)
        totals = (
            loss + nll.sum(where=loss_mask),
            d_head + dot("btd,btv->dv", x, d_logits.astype(x.dtype)),
        )
        return totals, dot("btv,vd->btd", d_logits, head)

    # The head's gradient is accumulated transposed, or every chunk's logits would have to be.
    init = jnp.zeros(()), jnp.zeros(head.T.shape)
    (loss, d_head), dx = scan_queries(add_chunk, init, (x, *constants), chunk_size)
    return loss, (dx, d_head.T)
