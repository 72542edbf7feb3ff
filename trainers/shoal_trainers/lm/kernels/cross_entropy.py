"""Cross-entropy over the vocabulary, a chunk of tokens at a time, with no array of all logits."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from shoal_trainers.lm.kernels.fused_loss import eagerly
from shoal_trainers.lm.kernels.tiles import dot, scan_queries


def cross_entropy(
    x: jax.Array, head: jax.Array, targets: jax.Array, scored: jax.Array, size: int
) -> jax.Array:
    """The sum over the scored tokens, for x [row, token, width] and head [vocabulary, width]."""
    x, targets, scored = (a.reshape(1, -1, *a.shape[2:]) for a in (x, targets, scored))
    return eagerly(partial(_with_gradient, size), (x, head), (targets, scored))


def _with_gradient(size: int, operands: Any, constants: Any) -> tuple[jax.Array, Any]:
    x, head = operands

    def add_chunk(totals: Any, chunk: Any) -> Any:
        (loss, d_head), (x, targets, scored) = totals, chunk
        logits = dot("btd,vd->btv", x, head)
        logits -= logits.max(-1, keepdims=True)
        odds = jnp.exp(logits)
        total = odds.sum(-1)
        surprise = jnp.log(total) - jnp.take_along_axis(logits, targets[..., None], -1)[..., 0]
        is_target = targets[..., None] == jnp.arange(len(head))
        d_logits = jnp.where(scored[..., None], odds / total[..., None] - is_target, 0)
        totals = (
            loss + surprise.sum(where=scored),
            d_head + dot("btd,btv->dv", x, d_logits.astype(x.dtype)),
        )
        return totals, dot("btv,vd->btd", d_logits, head)

    start = jnp.zeros(()), jnp.zeros(head.T.shape)  # or every chunk's logits would be transposed
    (loss, d_head), dx = scan_queries(add_chunk, start, (x, *constants), size)
    return loss, (dx, d_head.T)
