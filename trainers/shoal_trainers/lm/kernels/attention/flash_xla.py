"""Attention tile by tile, with a running softmax (Dao et al., 2022), for any device.

Dimensions: b row, t query, s key, g key head, h query head of one key head, d head size.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from shoal_trainers.lm.kernels.tiles import (
    NEVER,
    Sight,
    add_to_block,
    dot,
    from_blocks,
    in_blocks,
    scan_queries,
)
from shoal_trainers.lm.remat import kept


@partial(jax.custom_vjp, nondiff_argnums=(4,))
def blocked_attention(
    q: jax.Array, k: jax.Array, v: jax.Array, sight: Sight, size: int
) -> tuple[jax.Array, jax.Array]:
    """Gives [b, t, head, d], and the logarithm of each softmax's sum, which has no gradient.

    Consecutive query heads share a key head.
    """
    keys, values = key_blocks(k, size), key_blocks(v, size)

    def attend(_: None, chunk: Any) -> Any:
        q, sight = by_key_head(chunk[0], k.shape[2]), chunk[1]

        def add_block(block: jax.Array, running: Any) -> Any:
            old_peak, total, mixed = running
            logits = tile_logits(q, keys[block], sight.of_block(block, size))
            peak = jnp.maximum(old_peak, logits.max(-1))
            odds, fade = jnp.exp(logits - peak[..., None]), jnp.exp(old_peak - peak)
            mixed = mixed * fade[..., None] + dot("bghts,bgsd->bghtd", odds, values[block])
            return peak, total * fade + odds.sum(-1), mixed

        each = q.shape[:-1]
        start = jnp.full(each, NEVER / 2), jnp.zeros(each), jnp.zeros((*each, v.shape[-1]))
        peak, total, mixed = sight.over_blocks(add_block, start, size)
        total = jnp.where(total > 0, total, 1)  # a query that only fills a chunk up
        mixed = (mixed / total[..., None]).astype(v.dtype)
        return None, (_by_query(mixed), _by_query(peak + jnp.log(total)))

    return scan_queries(attend, None, (q, sight), size)[1]


def _forward(q: jax.Array, k: jax.Array, v: jax.Array, sight: Sight, size: int) -> Any:
    outputs = kept("attention", blocked_attention(q, k, v, sight, size))
    return outputs, (q, k, v, sight, *outputs)


def _backward(size: int, saved: Any, cotangents: Any) -> Any:
    (q, k, v, sight, mixed, log_total), d_mixed = saved, cotangents[0]
    keys, values = key_blocks(k, size), key_blocks(v, size)
    expected = dot("bthd,bthd->bth", mixed, d_mixed)

    def add_chunk(totals: Any, chunk: Any) -> Any:
        *arrays, sight = chunk
        q, d_mixed, log_total, expected = (by_key_head(array, k.shape[2]) for array in arrays)

        def add_block(block: jax.Array, totals: Any) -> Any:
            dq, dk, dv = totals
            logits = tile_logits(q, keys[block], sight.of_block(block, size))
            p = jnp.exp(logits - log_total[..., None])
            d_logits = p * (dot("bghtd,bgsd->bghts", d_mixed, values[block]) - expected[..., None])
            return (
                dq + dot("bghts,bgsd->bghtd", d_logits, keys[block]),
                add_to_block(dk, block, dot("bghtd,bghts->bgds", q, d_logits.astype(q.dtype))),
                add_to_block(dv, block, dot("bghtd,bghts->bgds", d_mixed, p.astype(q.dtype))),
            )

        dq, *totals = sight.over_blocks(add_block, (jnp.zeros(q.shape), *totals), size)
        return totals, _by_query(dq.astype(q.dtype))

    # Transposed, since otherwise every tile would have to be.
    zeros = [jnp.zeros(blocks.mT.shape) for blocks in (keys, values)]
    totals, dq = scan_queries(add_chunk, zeros, (q, d_mixed, log_total, expected, sight), size)
    dk, dv = (from_blocks(jnp.moveaxis(d, 4, 2), k.shape[1]).astype(k.dtype) for d in totals)
    return dq, dk, dv, None


blocked_attention.defvjp(_forward, _backward)


def tile_logits(q: jax.Array, k: jax.Array, allowed: jax.Array) -> jax.Array:
    return jnp.where(allowed[:, None, None], dot("bghtd,bgsd->bghts", q, k), NEVER)


def key_blocks(array: jax.Array, size: int) -> jax.Array:
    """From [b, s, g, d] to [block, b, g, s, d]."""
    return in_blocks(array, size).swapaxes(2, 3)


def by_key_head(array: jax.Array, key_heads: int) -> jax.Array:
    """From [b, t, head, ...] to [b, g, h, t, ...]."""
    return jnp.moveaxis(array.reshape(*array.shape[:2], key_heads, -1, *array.shape[3:]), 1, 3)


def _by_query(array: jax.Array) -> jax.Array:
    array = jnp.moveaxis(array, 3, 1)
    return array.reshape(*array.shape[:2], -1, *array.shape[4:])
