"""`blocked_attention` as fused Pallas kernels for GPUs, for a `Sight` without bits.

JAX's own attention kernels take no documents, or are gone from its newest releases.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton

from shoal_trainers.lm.kernels.tiles import NEVER, Span, dot
from shoal_trainers.lm.remat import kept

TILE = 64


def attention(
    q: jax.Array, k: jax.Array, v: jax.Array, span: Span, interpret: bool
) -> tuple[jax.Array, jax.Array]:
    """For queries and keys that fill whole tiles."""

    def by_head(array: jax.Array) -> jax.Array:
        filler = max(16, pl.next_power_of_2(array.shape[-1])) - array.shape[-1]
        return jnp.pad(array.swapaxes(1, 2), [(0, 0)] * 3 + [(0, filler)])

    places = (ends[:, None] for ends in span)
    mixed, log_sums = _attention(interpret, by_head(q), by_head(k), by_head(v), *places)
    return mixed.swapaxes(1, 2)[..., : v.shape[-1]], log_sums.swapaxes(1, 2)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attention(interpret: bool, q: Any, k: Any, v: Any, first: Any, last: Any) -> Any:
    outputs = _like(v, q), jax.ShapeDtypeStruct(q.shape[:3], jnp.float32)
    return _call(_attend, (q, first, last), (k, v), outputs, interpret)


def _forward(interpret: bool, *operands: Any) -> Any:
    outputs = kept("attention", _attention(interpret, *operands))
    return outputs, (*operands, *outputs)


def _backward(interpret: bool, saved: Any, cotangents: Any) -> Any:
    (q, k, v, first, last, mixed, log_sums), d_mixed = saved, cotangents[0]
    per_query = q, first, last, d_mixed, log_sums, dot("bhtd,bhtd->bht", mixed, d_mixed)
    [dq] = _call(_for_queries, per_query, (k, v), [_like(q, q)], interpret)
    outputs = [jax.ShapeDtypeStruct((*q.shape[:2], *a.shape[2:]), a.dtype) for a in (k, v)]
    per_key = k, v, *_tiles_that_see(first, last, k.shape[2])
    dk, dv = (
        d.reshape(*k.shape[:2], -1, *d.shape[2:]).sum(2)
        for d in _call(_for_keys, per_key, per_query, outputs, interpret)
    )
    return dq, dk, dv, None, None


_attention.defvjp(_forward, _backward)


def _attend(q: Any, first: Any, last: Any, k: Any, v: Any, mixed: Any, log_sums: Any) -> None:
    q, first, last = q[...], first[...], last[...]

    def add_tile(tile: jax.Array, running: Any) -> Any:
        (old_peak, total, mixed), keys = running, pl.ds(tile * TILE, TILE)
        logits = _logits(q, k[keys], first, last, tile)
        peak = jnp.maximum(old_peak, logits.max(1))
        odds, fade = jnp.exp(logits - peak[:, None]), jnp.exp(old_peak - peak)
        mixed = mixed * fade[:, None] + triton.dot(odds.astype(v.dtype), v[keys])
        return peak, total * fade + odds.sum(1), mixed

    start = jnp.full(TILE, NEVER / 2), jnp.zeros(TILE), jnp.zeros(mixed.shape)
    peak, total, result = _over_keys(first, last, add_tile, start)
    mixed[...] = (result / total[:, None]).astype(mixed.dtype)
    log_sums[...] = peak + jnp.log(total)


def _for_queries(*references: Any) -> None:
    *per_query, k, v, dq = references
    per_query = [reference[...] for reference in per_query]

    def add_tile(tile: jax.Array, total: jax.Array) -> jax.Array:
        keys = pl.ds(tile * TILE, TILE)
        return total + triton.dot(_gradients(per_query, k[keys], v[keys], tile)[1], k[keys])

    dq[...] = _over_keys(per_query[1], per_query[2], add_tile, jnp.zeros(dq.shape)).astype(dq.dtype)


def _for_keys(k: Any, v: Any, begin: Any, end: Any, *references: Any) -> None:
    *all_queries, dk, dv = references
    k, v, own = k[...], v[...], pl.program_id(0)

    def add_tile(tile: jax.Array, totals: Any) -> Any:
        per_query = [reference[pl.ds(tile * TILE, TILE)] for reference in all_queries]
        (p, d_logits), (q, _, _, d_mixed, _, _) = _gradients(per_query, k, v, own), per_query
        return totals[0] + triton.dot(d_logits.T, q), totals[1] + triton.dot(p.T, d_mixed)

    zeros = jnp.zeros(dk.shape), jnp.zeros(dv.shape)
    totals = jax.lax.fori_loop(begin[...].min(), end[...].max(), add_tile, zeros)
    dk[...], dv[...] = (total.astype(dk.dtype) for total in totals)


def _gradients(per_query: Any, k: jax.Array, v: jax.Array, tile: jax.Array) -> Any:
    """A tile's softmax, and the gradient of its logits."""
    q, first, last, d_mixed, log_sums, expected = per_query
    p = jnp.exp(_logits(q, k, first, last, tile) - log_sums[:, None])
    d_logits = p * (triton.dot(d_mixed, v.T) - expected[:, None])
    return p.astype(q.dtype), d_logits.astype(q.dtype)


def _logits(q: Any, k: Any, first: jax.Array, last: jax.Array, tile: jax.Array) -> jax.Array:
    places = (tile * TILE + jnp.arange(TILE))[None]
    return jnp.where(
        (first[:, None] <= places) & (places <= last[:, None]), triton.dot(q, k.T), NEVER
    )


def _over_keys(first: jax.Array, last: jax.Array, visit: Any, start: Any) -> Any:
    begin, end = (jax.lax.div(place, TILE) for place in (first.min(), last.max() + TILE))
    return jax.lax.fori_loop(begin, end, visit, start)


def _tiles_that_see(first: jax.Array, last: jax.Array, keys: int) -> list[jax.Array]:
    """For each key, the range of tiles of queries that may attend to its tile."""
    first, last = (ends.reshape(len(ends), -1, TILE, 1) // TILE for ends in (first, last))
    tiles, askers = jnp.arange(keys // TILE), jnp.arange(first.shape[1])[:, None]
    sees = (first.min(2) <= tiles) & (tiles <= last.max(2))
    ends = jnp.where(sees, askers, len(askers)).min(1), jnp.where(sees, askers + 1, 0).max(1)
    return [end[:, None].repeat(TILE, 2) for end in ends]


def _like(width: jax.Array, rows: jax.Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((*rows.shape[:3], width.shape[3]), rows.dtype)


def _call(kernel: Any, tiled: Any, whole: Any, outputs: Any, interpret: bool) -> Any:
    """Once for each tile of each head. All arrays are [row, head, token, ...]."""
    rows, heads, length = outputs[0].shape[:3]

    def block(array: Any, is_tiled: bool) -> pl.BlockSpec:
        sharing, rest = heads // array.shape[1], array.shape[3:]

        def place(tile: Any, head: Any, row: Any) -> tuple[Any, ...]:
            return row, jax.lax.div(head, sharing), tile if is_tiled else 0, *[0] * len(rest)

        return pl.BlockSpec((None, None, TILE if is_tiled else array.shape[2], *rest), place)

    return pl.pallas_call(
        kernel,
        tuple(outputs),
        grid=(length // TILE, heads, rows),
        in_specs=[*(block(a, True) for a in tiled), *(block(a, False) for a in whole)],
        out_specs=tuple(block(array, True) for array in outputs),
        compiler_params=triton.CompilerParams(num_warps=8, num_stages=1),
        interpret=interpret,
        name=f"attention{kernel.__name__}",
    )(*tiled, *whole)
