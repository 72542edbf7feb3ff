"""Flash attention (Dao et al., 2022) as XLA loops with an online softmax, for any device.

Dimensions: b batch, t query, s key, g KV head, h query head within a KV head, d head_dim.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from shoal_trainers.lm.kernels.mask import MASK_VALUE, AttentionMask
from shoal_trainers.lm.kernels.tiles import add_to_block, dot, from_blocks, scan_queries, to_blocks
from shoal_trainers.lm.kernels.trace_cache import cached_trace
from shoal_trainers.lm.remat import checkpoint_name


@partial(jax.custom_vjp, nondiff_argnums=(4,))
@cached_trace("tile_size")
def flash_attention(
    q: jax.Array, k: jax.Array, v: jax.Array, mask: AttentionMask, tile_size: int
) -> tuple[jax.Array, jax.Array]:
    """Returns the output [b, t, head, d] and each softmax's log-sum-exp, `lse` [b, t, head].

    Consecutive query heads share a KV head. No gradient flows through `lse`.
    """
    keys, values = kv_blocks(k, tile_size), kv_blocks(v, tile_size)

    def attend(_: None, chunk: Any) -> Any:
        q, mask = by_kv_head(chunk[0], k.shape[2]), chunk[1]

        def add_block(block: jax.Array, carry: Any) -> Any:
            old_max, sum_exp, acc = carry
            logits = tile_logits(q, keys[block], mask.of_block(block, tile_size))
            running_max = jnp.maximum(old_max, logits.max(-1))
            exp_logits = jnp.exp(logits - running_max[..., None])
            rescale = jnp.exp(old_max - running_max)
            acc = acc * rescale[..., None] + dot("bghts,bgsd->bghtd", exp_logits, values[block])
            return running_max, sum_exp * rescale + exp_logits.sum(-1), acc

        shape = q.shape[:-1]
        init = jnp.full(shape, MASK_VALUE / 2), jnp.zeros(shape), jnp.zeros((*shape, v.shape[-1]))
        running_max, sum_exp, acc = mask.loop_over_blocks(add_block, init, tile_size)
        sum_exp = jnp.where(sum_exp > 0, sum_exp, 1)  # a query that pads the chunk has no keys
        out = (acc / sum_exp[..., None]).astype(v.dtype)
        return None, (_by_query(out), _by_query(running_max + jnp.log(sum_exp)))

    return scan_queries(attend, None, (q, mask), tile_size)[1]


def _forward(q: jax.Array, k: jax.Array, v: jax.Array, mask: AttentionMask, tile_size: int) -> Any:
    outputs = checkpoint_name(flash_attention(q, k, v, mask, tile_size), "attention")
    return outputs, (q, k, v, mask, *outputs)


def _backward(tile_size: int, residuals: Any, cotangents: Any) -> Any:
    (q, k, v, mask, out, lse), d_out = residuals, cotangents[0]
    keys, values = kv_blocks(k, tile_size), kv_blocks(v, tile_size)
    delta = dot("bthd,bthd->bth", out, d_out)

    def add_chunk(totals: Any, chunk: Any) -> Any:
        *arrays, mask = chunk
        q, d_out, lse, delta = (by_kv_head(array, k.shape[2]) for array in arrays)

        def add_block(block: jax.Array, totals: Any) -> Any:
            dq, dk, dv = totals
            logits = tile_logits(q, keys[block], mask.of_block(block, tile_size))
            p = jnp.exp(logits - lse[..., None])
            d_logits = p * (dot("bghtd,bgsd->bghts", d_out, values[block]) - delta[..., None])
            return (
                dq + dot("bghts,bgsd->bghtd", d_logits, keys[block]),
                add_to_block(dk, block, dot("bghtd,bghts->bgds", q, d_logits.astype(q.dtype))),
                add_to_block(dv, block, dot("bghtd,bghts->bgds", d_out, p.astype(q.dtype))),
            )

        dq, *totals = mask.loop_over_blocks(add_block, (jnp.zeros(q.shape), *totals), tile_size)
        return totals, _by_query(dq.astype(q.dtype))

    # dk and dv are accumulated transposed, or every tile would have to be.
    zeros = [jnp.zeros(blocks.mT.shape) for blocks in (keys, values)]
    totals, dq = scan_queries(add_chunk, zeros, (q, d_out, lse, delta, mask), tile_size)
    dk, dv = (from_blocks(jnp.moveaxis(d, 4, 2), k.shape[1]).astype(k.dtype) for d in totals)
    return dq, dk, dv, None


flash_attention.defvjp(_forward, _backward)


def tile_logits(q: jax.Array, k: jax.Array, allowed: jax.Array) -> jax.Array:
    return jnp.where(allowed[:, None, None], dot("bghtd,bgsd->bghts", q, k), MASK_VALUE)


def kv_blocks(array: jax.Array, size: int) -> jax.Array:
    """Reshapes [b, s, g, d] to [block, b, g, s, d]."""
    return to_blocks(array, size).swapaxes(2, 3)


def by_kv_head(array: jax.Array, kv_heads: int) -> jax.Array:
    """Reshapes [b, t, head, ...] to [b, g, h, t, ...]."""
    return jnp.moveaxis(array.reshape(*array.shape[:2], kv_heads, -1, *array.shape[3:]), 1, 3)


def _by_query(array: jax.Array) -> jax.Array:
    array = jnp.moveaxis(array, 3, 1)
    return array.reshape(*array.shape[:2], -1, *array.shape[4:])
