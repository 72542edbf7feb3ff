"""Sparse attention that gathers each query's top-k latents, so that its cost follows top-k.

This is MLA's absorbed (multi-query) form: one latent is the key and the value of all heads.
Dimensions: b batch, t query, s selected key, h head, c latent.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from shoal_trainers.lm.kernels.mask import MASK_VALUE
from shoal_trainers.lm.kernels.tiles import dot, scan_queries
from shoal_trainers.lm.kernels.trace_cache import cached_trace
from shoal_trainers.lm.remat import checkpoint_name

MOST_TILE_HEADS = 64  # in the GPU's kernel, where this many heads share one read of the keys


@partial(jax.custom_vjp, nondiff_argnums=(3,))
@cached_trace("chunk_size")
def gathered_attention(
    q: jax.Array, latents: jax.Array, indices: jax.Array, chunk_size: int
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns the output [b, t, h, c], `lse`, and the probabilities averaged over the heads.

    An index of -1 is masked. Gradients flow through the output only.
    """

    def attend(_: None, chunk: Any) -> Any:
        q, indices = chunk
        keys = gather(latents, indices)
        logits = jnp.where(indices[:, :, None] >= 0, dot("bthc,btsc->bths", q, keys), MASK_VALUE)
        max_logit = logits.max(-1, keepdims=True)
        exp_logits = jnp.exp(logits - max_logit)
        p = exp_logits / (sum_exp := exp_logits.sum(-1, keepdims=True))
        out = dot("bths,btsc->bthc", p, keys).astype(q.dtype)
        return None, (out, (max_logit + jnp.log(sum_exp))[..., 0], p.mean(2))

    return scan_queries(attend, None, (q, indices), chunk_size)[1]


def _forward(q: jax.Array, latents: jax.Array, indices: jax.Array, chunk_size: int) -> Any:
    outputs = checkpoint_name(gathered_attention(q, latents, indices, chunk_size), "attention")
    return outputs, (q, latents, indices, *outputs[:2])


def _backward(chunk_size: int, residuals: Any, cotangents: Any) -> Any:
    (q, latents, indices, out, lse), d_out = residuals, cotangents[0]
    delta = dot("bthd,bthd->bth", out, d_out)

    def add_chunk(d_latents: jax.Array, chunk: Any) -> Any:
        q, d_out, indices, lse, delta = chunk
        # Keys and values are the same array, so one matmul does the work of two.
        keys, q_and_d_out = gather(latents, indices), jnp.concatenate([q, d_out], 2)
        logits, dp = jnp.split(dot("bthc,btsc->bths", q_and_d_out, keys), 2, 2)
        p = jnp.exp(jnp.where(indices[:, :, None] >= 0, logits, MASK_VALUE) - lse[..., None])
        d_logits = p * (dp - delta[..., None])
        d_keys = dot("bths,bthc->btsc", jnp.concatenate([d_logits, p], 2), q_and_d_out)
        dq = dot("bths,btsc->bthc", d_logits, keys).astype(q.dtype)
        return scatter_add(d_latents, indices, d_keys), dq

    per_query = q, d_out, indices, lse, delta
    d_latents, dq = scan_queries(add_chunk, jnp.zeros(latents.shape), per_query, chunk_size)
    return dq, d_latents.astype(latents.dtype), None


gathered_attention.defvjp(_forward, _backward)


def gather(keys: jax.Array, indices: jax.Array) -> jax.Array:
    """Gathers [b, t, s, c] from [b, all keys, c]. An index of -1 gives the first key."""

    def in_sequence(keys: jax.Array, indices: jax.Array) -> jax.Array:
        return keys.at[indices].get(mode="promise_in_bounds")

    return jax.vmap(in_sequence)(keys, jnp.maximum(indices, 0))


def scatter_add(keys: jax.Array, indices: jax.Array, updates: jax.Array) -> jax.Array:
    """Adds [b, t, s, c] into [b, all keys, c], as the transpose of `gather`."""

    def in_sequence(keys: jax.Array, indices: jax.Array, updates: jax.Array) -> jax.Array:
        return keys.at[indices].add(updates, mode="promise_in_bounds")

    return jax.vmap(in_sequence)(keys, jnp.maximum(indices, 0), updates)
