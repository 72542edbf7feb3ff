"""Flash attention as Pallas Triton kernels for GPUs, for a mask of key ranges.

JAX's own GPU attention kernels take no packed documents, or are gone from its newest releases.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton

from shoal_trainers.lm.kernels.mask import MASK_VALUE, KeyRange
from shoal_trainers.lm.kernels.shared_memory import shared_memory_kib
from shoal_trainers.lm.kernels.tiles import dot
from shoal_trainers.lm.remat import checkpoint_name


class _Tiling(NamedTuple):
    size: int
    interpret: bool


def flash_attention(
    q: jax.Array, k: jax.Array, v: jax.Array, key_range: KeyRange, interpret: bool
) -> tuple[jax.Array, jax.Array]:
    """Returns the output and `lse`. The numbers of queries and keys must be multiples of 64."""

    def by_head(array: jax.Array) -> jax.Array:
        padding = max(16, pl.next_power_of_2(array.shape[-1])) - array.shape[-1]
        return jnp.pad(array.swapaxes(1, 2), [(0, 0)] * 3 + [(0, padding)])

    bounds = (bound[:, None] for bound in key_range)
    tiling = _Tiling(_tile_size(q.shape[-1]), interpret)
    out, lse = _attention(tiling, by_head(q), by_head(k), by_head(v), *bounds)
    return out.swapaxes(1, 2)[..., : v.shape[-1]], lse.swapaxes(1, 2)


def _tile_size(head_dim: int) -> int:
    return 64 if head_dim <= 128 or shared_memory_kib() >= 128 else 32


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attention(tiling: _Tiling, q: Any, k: Any, v: Any, first: Any, last: Any) -> Any:
    out = jax.ShapeDtypeStruct((*q.shape[:3], v.shape[3]), q.dtype)
    lse = jax.ShapeDtypeStruct(q.shape[:3], jnp.float32)
    return _launch(_forward_kernel, (q, first, last), (k, v), (out, lse), tiling)


def _forward(tiling: _Tiling, *operands: Any) -> Any:
    outputs = checkpoint_name(_attention(tiling, *operands), "attention")
    return outputs, (*operands, *outputs)


def _backward(tiling: _Tiling, residuals: Any, cotangents: Any) -> Any:
    (q, k, v, first, last, out, lse), d_out = residuals, cotangents[0]
    per_query = q, first, last, d_out, lse, dot("bhtd,bhtd->bht", out, d_out)
    like_q = jax.ShapeDtypeStruct(q.shape, q.dtype)
    [dq] = _launch(_dq_kernel, per_query, (k, v), [like_q], tiling)
    outputs = [jax.ShapeDtypeStruct((*q.shape[:2], *a.shape[2:]), a.dtype) for a in (k, v)]
    per_key = k, v, *_query_tile_ranges(first, last, k.shape[2], tiling.size)
    dk, dv = (
        d.reshape(*k.shape[:2], -1, *d.shape[2:]).sum(2)
        for d in _launch(_dkv_kernel, per_key, per_query, outputs, tiling)
    )
    return dq, dk, dv, None, None


_attention.defvjp(_forward, _backward)


def _forward_kernel(q: Any, first: Any, last: Any, k: Any, v: Any, out: Any, lse: Any) -> None:
    q, first, last = q[...], first[...], last[...]

    def add_tile(tile: jax.Array, carry: Any) -> Any:
        (old_max, sum_exp, acc), keys = carry, _tile(tile, len(q))
        logits = _logits(q, k[keys], first, last, tile)
        running_max = jnp.maximum(old_max, logits.max(1))
        exp_logits, rescale = jnp.exp(logits - running_max[:, None]), jnp.exp(old_max - running_max)
        acc = acc * rescale[:, None] + triton.dot(exp_logits.astype(v.dtype), v[keys])
        return running_max, sum_exp * rescale + exp_logits.sum(1), acc

    init = jnp.full(len(q), MASK_VALUE / 2), jnp.zeros(len(q)), jnp.zeros(out.shape)
    running_max, sum_exp, acc = _loop_over_keys(first, last, add_tile, init)
    out[...] = (acc / sum_exp[:, None]).astype(out.dtype)
    lse[...] = running_max + jnp.log(sum_exp)


def _dq_kernel(*refs: Any) -> None:
    *per_query, k, v, dq = refs
    per_query = [ref[...] for ref in per_query]

    def add_tile(tile: jax.Array, acc: jax.Array) -> jax.Array:
        keys = _tile(tile, dq.shape[0])
        return acc + triton.dot(_softmax_and_grad(per_query, k[keys], v[keys], tile)[1], k[keys])

    acc = _loop_over_keys(per_query[1], per_query[2], add_tile, jnp.zeros(dq.shape))
    dq[...] = acc.astype(dq.dtype)


def _dkv_kernel(k: Any, v: Any, begin: Any, end: Any, *refs: Any) -> None:
    *all_queries, dk, dv = refs
    k, v, key_tile = k[...], v[...], pl.program_id(0)

    def add_tile(tile: jax.Array, accs: Any) -> Any:
        per_query = [ref[_tile(tile, len(k))] for ref in all_queries]
        p, d_logits = _softmax_and_grad(per_query, k, v, key_tile)
        q, _, _, d_out, _, _ = per_query
        return accs[0] + triton.dot(d_logits.T, q), accs[1] + triton.dot(p.T, d_out)

    zeros = jnp.zeros(dk.shape), jnp.zeros(dv.shape)
    accs = jax.lax.fori_loop(begin[...].min(), end[...].max(), add_tile, zeros)
    dk[...], dv[...] = (acc.astype(dk.dtype) for acc in accs)


def _softmax_and_grad(per_query: Any, k: jax.Array, v: jax.Array, tile: jax.Array) -> Any:
    """Returns a tile's attention probabilities, and the gradient of its logits."""
    q, first, last, d_out, lse, delta = per_query
    p = jnp.exp(_logits(q, k, first, last, tile) - lse[:, None])
    d_logits = p * (triton.dot(d_out, v.T) - delta[:, None])
    return p.astype(q.dtype), d_logits.astype(q.dtype)


def _logits(q: Any, k: Any, first: jax.Array, last: jax.Array, tile: jax.Array) -> jax.Array:
    keys = (tile * len(k) + jnp.arange(len(k)))[None]
    allowed = (first[:, None] <= keys) & (keys <= last[:, None])
    return jnp.where(allowed, triton.dot(q, k.T), MASK_VALUE)


def _tile(number: jax.Array, size: int) -> Any:
    return pl.ds(number * size, size)


def _loop_over_keys(first: jax.Array, last: jax.Array, body: Any, init: Any) -> Any:
    size = len(first)
    begin, end = (jax.lax.div(key, size) for key in (first.min(), last.max() + size))
    return jax.lax.fori_loop(begin, end, body, init)


def _query_tile_ranges(first: jax.Array, last: jax.Array, keys: int, size: int) -> list[jax.Array]:
    """Returns, for each key, the start and end of the query tiles that may attend to its tile."""
    first, last = (bound.reshape(len(bound), -1, size, 1) // size for bound in (first, last))
    key_tiles, query_tiles = jnp.arange(keys // size), jnp.arange(first.shape[1])[:, None]
    attends = (first.min(2) <= key_tiles) & (key_tiles <= last.max(2))
    begin = jnp.where(attends, query_tiles, len(query_tiles)).min(1)
    end = jnp.where(attends, query_tiles + 1, 0).max(1)
    return [bound[:, None].repeat(size, 2) for bound in (begin, end)]


def _launch(kernel: Any, tiled: Any, whole: Any, outputs: Any, tiling: _Tiling) -> Any:
    """Runs a kernel once for each tile of each head. All arrays are [batch, head, token, ...]."""
    batch, heads, length = outputs[0].shape[:3]

    def block_spec(array: Any, is_tiled: bool) -> pl.BlockSpec:
        group_size, rest = heads // array.shape[1], array.shape[3:]

        def index_map(tile: Any, head: Any, sequence: Any) -> tuple[Any, ...]:
            kv_head = jax.lax.div(head, group_size)
            return sequence, kv_head, tile if is_tiled else 0, *[0] * len(rest)

        tokens = tiling.size if is_tiled else array.shape[2]
        return pl.BlockSpec((None, None, tokens, *rest), index_map)

    return pl.pallas_call(
        kernel,
        tuple(outputs),
        grid=(length // tiling.size, heads, batch),
        in_specs=[*(block_spec(a, True) for a in tiled), *(block_spec(a, False) for a in whole)],
        out_specs=tuple(block_spec(array, True) for array in outputs),
        compiler_params=triton.CompilerParams(num_warps=8, num_stages=1),
        interpret=tiling.interpret,
        name=f"flash_attention{kernel.__name__}",
    )(*tiled, *whole)
