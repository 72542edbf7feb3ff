"""Attention over each query's own list of latents, at a cost that follows top-k, not the length.

A latent serves all heads, as key and as value. Dimensions: b row, t query, s key, h head, c latent.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from shoal_trainers.lm.kernels.tiles import NEVER, dot, scan_queries
from shoal_trainers.lm.remat import kept


@partial(jax.custom_vjp, nondiff_argnums=(3,))
def gathered_attention(
    q: jax.Array, latents: jax.Array, chosen: jax.Array, size: int
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Gives [b, t, h, c]. Then, with no gradient, each softmax's log sum and the heads' mean."""

    def attend(_: None, chunk: Any) -> Any:
        q, chosen = chunk
        keys = gather(latents, chosen)
        logits = jnp.where(chosen[:, :, None] >= 0, dot("bthc,btsc->bths", q, keys), NEVER)
        peak = logits.max(-1, keepdims=True)
        odds = jnp.exp(logits - peak)
        p = odds / (total := odds.sum(-1, keepdims=True))
        mixed = dot("bths,btsc->bthc", p, keys).astype(q.dtype)
        return None, (mixed, (peak + jnp.log(total))[..., 0], p.mean(2))

    return scan_queries(attend, None, (q, chosen), size)[1]


def _forward(q: jax.Array, latents: jax.Array, chosen: jax.Array, size: int) -> Any:
    outputs = kept("attention", gathered_attention(q, latents, chosen, size))
    return outputs, (q, latents, chosen, *outputs[:2])


def _backward(size: int, saved: Any, cotangents: Any) -> Any:
    (q, latents, chosen, mixed, log_total), d_mixed = saved, cotangents[0]
    expected = dot("bthd,bthd->bth", mixed, d_mixed)

    def add_chunk(d_latents: jax.Array, chunk: Any) -> Any:
        q, d_mixed, chosen, log_total, expected = chunk
        # As keys and as values are the same, one product does the work of two.
        keys, both = gather(latents, chosen), jnp.concatenate([q, d_mixed], 2)
        logits, dp = jnp.split(dot("bthc,btsc->bths", both, keys), 2, 2)
        p = jnp.exp(jnp.where(chosen[:, :, None] >= 0, logits, NEVER) - log_total[..., None])
        d_logits = p * (dp - expected[..., None])
        d_keys = dot("bths,bthc->btsc", jnp.concatenate([d_logits, p], 2), both)
        dq = dot("bths,btsc->bthc", d_logits, keys).astype(q.dtype)
        return scatter_add(d_latents, chosen, d_keys), dq

    per_query = q, d_mixed, chosen, log_total, expected
    d_latents, dq = scan_queries(add_chunk, jnp.zeros(latents.shape), per_query, size)
    return dq, d_latents.astype(latents.dtype), None


gathered_attention.defvjp(_forward, _backward)


def gather(keys: jax.Array, chosen: jax.Array) -> jax.Array:
    """From [b, all keys, c] to [b, t, s, c]. A choice of -1 gives the first key."""
    return jax.vmap(lambda row, places: row.at[places].get(mode="promise_in_bounds"))(
        keys, jnp.maximum(chosen, 0)
    )


def scatter_add(keys: jax.Array, chosen: jax.Array, values: jax.Array) -> jax.Array:
    return jax.vmap(lambda row, places, more: row.at[places].add(more, mode="promise_in_bounds"))(
        keys, jnp.maximum(chosen, 0), values
    )
