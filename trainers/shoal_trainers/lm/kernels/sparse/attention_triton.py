"""Gathered attention as Pallas Triton kernels, so that the gathered keys never reach GPU memory.

A program takes one query and a tile of its heads, which are the rows of its matmuls. Triton's
arrays are powers of two, so a latent is read in two parts: its values, and its RoPE features.
Dimensions: b batch, t query, s selected key, h head, c latent.
"""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton

from shoal_trainers.lm.kernels.mask import MASK_VALUE
from shoal_trainers.lm.kernels.shared_memory import shared_memory_kib
from shoal_trainers.lm.kernels.sparse.attention import MOST_TILE_HEADS, scatter_add
from shoal_trainers.lm.kernels.tiles import dot, scan_queries
from shoal_trainers.lm.remat import checkpoint_name

_TILE_KEYS = 32
_KIB_FOR_A_HEAD = 3.5  # of shared memory, at the largest latents, with its share of the keys


class _Tiling(NamedTuple):
    chunk_size: int
    heads: int
    value_dim: int
    interpret: bool


def fused_gathered_attention(
    q: jax.Array,
    latents: jax.Array,
    indices: jax.Array,
    chunk_size: int,
    value_dim: int,
    interpret: bool,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns what `gathered_attention` does, with the output's first `value_dim` features only."""
    heads = math.gcd(q.shape[2], MOST_TILE_HEADS)
    while heads * _KIB_FOR_A_HEAD > shared_memory_kib():
        heads //= 2
    return _attention(_Tiling(chunk_size, heads, value_dim, interpret), q, latents, indices)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attention(tiling: _Tiling, q: jax.Array, latents: jax.Array, indices: jax.Array) -> Any:
    def attend(_: None, chunk: Any) -> Any:
        q, indices = chunk
        outputs = [((tiling.value_dim,), q.dtype), ((), "float32"), (indices.shape[2:], "float32")]
        out, lse, logits = _launch(_forward_kernel, latents, indices, [q], outputs, tiling)
        return None, (out, lse, jnp.exp(logits - lse[..., None]).mean(2))

    return scan_queries(attend, None, (q, indices), tiling.chunk_size)[1]


def _forward(tiling: _Tiling, *operands: Any) -> Any:
    outputs = checkpoint_name(_attention(tiling, *operands), "attention")
    return outputs, (*operands, *outputs[:2])


def _backward(tiling: _Tiling, residuals: Any, cotangents: Any) -> Any:
    (q, latents, indices, out, lse), d_out = residuals, cotangents[0]

    def add_chunk(d_latents: jax.Array, chunk: Any) -> Any:
        indices, per_head = chunk
        q, d_out = per_head[:2]
        outputs = [(q.shape[3:], q.dtype), ((2, indices.shape[2]), q.dtype)]
        dq, weights = _launch(_backward_kernel, latents, indices, per_head, outputs, tiling)
        # A key's gradient sums over all heads, and a program has only some of them.
        d_out = jnp.pad(d_out, [(0, 0)] * 3 + [(0, q.shape[3] - tiling.value_dim)])
        d_keys = jnp.einsum("bthns,bthnc->btsc", weights, jnp.stack([q, d_out], 3))
        return scatter_add(d_latents, indices, d_keys.astype(jnp.float32)), dq

    per_query = indices, (q, d_out, lse, dot("bthc,bthc->bth", out, d_out))
    d_latents, dq = scan_queries(add_chunk, jnp.zeros(latents.shape), per_query, tiling.chunk_size)
    return dq, d_latents.astype(latents.dtype), None


_attention.defvjp(_forward, _backward)


def _forward_kernel(latents: Any, indices: Any, q: Any, out: Any, lse: Any, logits: Any) -> None:
    parts = _parts(q.shape[1], out.shape[1])
    q = [q[:, part] for part in parts]

    def add_tile(tile: jax.Array, carry: Any) -> Any:
        (old_max, sum_exp, acc), slots = carry, pl.ds(tile * _TILE_KEYS, _TILE_KEYS)
        (values, _), tile_logits = _keys_and_logits(q, latents, indices[slots], parts)
        logits[:, slots] = tile_logits
        running_max = jnp.maximum(old_max, tile_logits.max(1))
        exp_logits = jnp.exp(tile_logits - running_max[:, None])
        rescale = jnp.exp(old_max - running_max)
        acc = acc * rescale[:, None] + triton.dot(exp_logits.astype(values.dtype), values)
        return running_max, sum_exp * rescale + exp_logits.sum(1), acc

    init = jnp.full(lse.shape, MASK_VALUE), jnp.zeros(lse.shape), jnp.zeros(out.shape)
    tiles = indices.shape[0] // _TILE_KEYS
    running_max, sum_exp, acc = jax.lax.fori_loop(0, tiles, add_tile, init)
    out[...] = (acc / sum_exp[:, None]).astype(out.dtype)
    lse[...] = running_max + jnp.log(sum_exp)


def _backward_kernel(
    latents: Any, indices: Any, q: Any, d_out: Any, lse: Any, delta: Any, dq: Any, weights: Any
) -> None:
    """Writes `dq`, and the weights of `q` and of `d_out` in each key's gradient."""
    parts = _parts(q.shape[1], d_out.shape[1])
    q, d_out, lse, delta = [q[:, part] for part in parts], d_out[...], lse[...], delta[...]

    def add_tile(tile: jax.Array, accs: Any) -> Any:
        slots = pl.ds(tile * _TILE_KEYS, _TILE_KEYS)
        keys, logits = _keys_and_logits(q, latents, indices[slots], parts)
        p = jnp.exp(logits - lse[:, None])
        d_logits = (p * (triton.dot(d_out, keys[0].T) - delta[:, None])).astype(dq.dtype)
        weights[:, 0, slots], weights[:, 1, slots] = d_logits, p.astype(dq.dtype)
        return [acc + triton.dot(d_logits, part) for acc, part in zip(accs, keys, strict=True)]

    zeros = [jnp.zeros(part.shape) for part in q]
    accs = jax.lax.fori_loop(0, indices.shape[0] // _TILE_KEYS, add_tile, zeros)
    for part, acc in zip(parts, accs, strict=True):
        dq[:, part] = acc.astype(dq.dtype)


def _parts(latent_dim: int, value_dim: int) -> list[Any]:
    return [pl.ds(0, value_dim), pl.ds(value_dim, latent_dim - value_dim)]


def _keys_and_logits(q: Any, latents: Any, indices: jax.Array, parts: list[Any]) -> Any:
    keys = [latents[jnp.maximum(indices, 0), part] for part in parts]
    logits = triton.dot(q[0], keys[0].T) + triton.dot(q[1], keys[1].T)
    return keys, jnp.where(indices[None] >= 0, logits, MASK_VALUE)


def _launch(
    kernel: Any,
    latents: jax.Array,
    indices: jax.Array,
    per_head: Any,
    outputs: Any,
    tiling: _Tiling,
) -> Any:
    """`per_head` has arrays [b, t, h, ...], and `outputs` the shapes and dtypes for one head."""
    batch, queries, heads = per_head[0].shape[:3]
    outputs = [jax.ShapeDtypeStruct((batch, queries, heads, *rest), kind) for rest, kind in outputs]

    def tile_of_heads(array: Any) -> pl.BlockSpec:
        rest = array.shape[3:]
        block = None, None, tiling.heads, *rest
        return pl.BlockSpec(block, lambda h, t, b: (b, t, h, *[0] * len(rest)))

    return pl.pallas_call(
        kernel,
        outputs,
        grid=(heads // tiling.heads, queries, batch),  # heads vary fastest, so keys stay in L2
        in_specs=[
            pl.BlockSpec((None, *latents.shape[1:]), lambda h, t, b: (b, 0, 0)),
            pl.BlockSpec((None, None, indices.shape[2]), lambda h, t, b: (b, t, 0)),
            *map(tile_of_heads, per_head),
        ],
        out_specs=[tile_of_heads(array) for array in outputs],
        compiler_params=triton.CompilerParams(num_warps=8, num_stages=2),
        interpret=tiling.interpret,
        name=f"gathered_attention{kernel.__name__}",
    )(latents, indices, *per_head)
