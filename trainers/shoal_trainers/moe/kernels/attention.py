"""Attention and the indexer's scores, for rows of packed documents.

Each function is written for one query and mapped over small chunks of them, which the backward
pass recomputes. So no array of length by length ever exists.

Dimensions: b row, t query, s key, g key head, h head, d head size, j indexer head.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.special import xlogy

from shoal_trainers.moe.groups import Group

_DENSE_CHUNK, _SPARSE_CHUNK = 64, 16
_ALONE = Group()


class Index(NamedTuple):
    """The indexer's projections."""

    queries: jax.Array  # [b, t, j, d]
    weights: jax.Array  # [b, t, j]
    keys: jax.Array  # [b, s, d]


class Span(NamedTuple):
    """The places in its row of the first and last keys that each query may see, [b, t]."""

    first: jax.Array
    last: jax.Array


def dense_attention(
    q: jax.Array, k: jax.Array, v: jax.Array, span: Span, index: Index | None, heads: Group = _ALONE
) -> tuple[jax.Array, jax.Array | None]:
    """Attends to all visible keys. Returns [b, t, h, d], and with `index` each query's KL.

    Consecutive query heads may share a key head. `heads` has the devices with the other heads.
    """

    def query(row: Any, q: jax.Array, span: Span, asked: Any) -> Any:
        k, v, index_keys = row
        visible = _visible(span, k.shape[1])
        p = _softmax(_dot("ghd,gsd->ghs", q.reshape(len(k), -1, q.shape[-1]), k), visible)
        output = jnp.einsum("ghs,gsd->ghd", p.astype(v.dtype), v).reshape(len(q), -1)
        return output, asked and _divergence(p, _scores(asked, index_keys), visible, heads)

    asked, index_keys = _sides(index)
    row = (k.swapaxes(1, 2), v.swapaxes(1, 2), index_keys)
    return _map_queries(query, row, (q, span, asked), _DENSE_CHUNK)


def sparse_attention(
    q: jax.Array, latents: jax.Array, chosen: jax.Array, index: Index | None, heads: Group = _ALONE
) -> tuple[jax.Array, jax.Array | None]:
    """Attends to the `chosen` latents, which serve all heads as keys and as values."""

    def query(row: Any, q: jax.Array, chosen: jax.Array, asked: Any) -> Any:
        present = chosen >= 0
        latents, index_keys = jax.tree.map(lambda x: jnp.take(x, chosen, 0, mode="clip"), row)
        p = _softmax(_dot("hd,sd->hs", q, latents), present)
        output = jnp.einsum("hs,sd->hd", p.astype(q.dtype), latents)
        return output, asked and _divergence(p, _scores(asked, index_keys), present, heads)

    asked, index_keys = _sides(index)
    return _map_queries(query, (latents, index_keys), (q, chosen, asked), _SPARSE_CHUNK)


def choose_keys(index: Index, span: Span, topk: int) -> jax.Array:
    """The places of each query's best visible keys, [b, t, topk]; -1 where there are too few."""

    def query(index_keys: jax.Array, span: Span, asked: Any) -> jax.Array:
        scores = _scores(asked, index_keys)
        # top_k ranks 0.0 above -0.0, but they are a tie, which goes to the lower position.
        scores = jnp.where(scores == 0, 0.0, scores)
        scores = jnp.where(_visible(span, len(scores)), scores, -jnp.inf)
        best, places = jax.lax.top_k(scores, min(topk, len(scores)))
        return jnp.where(best == -jnp.inf, -1, places)

    asked, index_keys = _sides(jax.lax.stop_gradient(index))
    return _map_queries(query, index_keys, (span, asked), _DENSE_CHUNK)


def recall(q: jax.Array, k: jax.Array, span: Span, chosen: jax.Array) -> jax.Array:
    """The share of each query's dense attention that falls on its chosen keys, [b, t]."""

    def query(k: jax.Array, q: jax.Array, span: Span, chosen: jax.Array) -> jax.Array:
        mass = _softmax(_dot("hd,hsd->hs", q, k), _visible(span, k.shape[1])).mean(0)
        return jnp.sum(mass[chosen], where=chosen >= 0)

    return _map_queries(query, k.swapaxes(1, 2), (q, span, chosen), _DENSE_CHUNK)


def _map_queries(query: Callable[..., Any], per_row: Any, per_query: Any, chunk: int) -> Any:
    # Rows are closed over in float32, so that their gradients add up in it across the chunks.
    def widened(x: jax.Array) -> jax.Array:
        return x.astype(jnp.float32) if jnp.issubdtype(x.dtype, jnp.floating) else x

    def one_row(arrays: Any) -> Any:
        row, queries = arrays
        length = len(jax.tree.leaves(queries)[0])

        @jax.checkpoint
        def one_query(wide: Any, arguments: Any) -> Any:
            return query(jax.tree.map(lambda w, x: w.astype(x.dtype), wide, row), *arguments)

        wide = jax.tree.map(widened, row)
        return jax.lax.map(lambda a: one_query(wide, a), queries, batch_size=min(chunk, length))

    return jax.lax.map(one_row, (per_row, per_query))


def _sides(index: Index | None) -> tuple[Any, Any]:
    return (None, None) if index is None else ((index.queries, index.weights), index.keys)


def _visible(span: Span, length: int) -> jax.Array:
    return (span.first <= jnp.arange(length)) & (jnp.arange(length) <= span.last)


def _scores(asked: tuple[jax.Array, jax.Array], keys: jax.Array) -> jax.Array:
    queries, weights = asked
    return jnp.sum(weights[:, None] * jax.nn.relu(_dot("jd,sd->js", queries, keys)), 0)


def _divergence(p: jax.Array, scores: jax.Array, allowed: jax.Array, heads: Group) -> jax.Array:
    """KL(attention || indexer). Only the indexer's side has a gradient."""
    target = heads.mean(jax.lax.stop_gradient(p).reshape(-1, len(scores)).mean(0))
    predicted = jax.nn.log_softmax(jnp.where(allowed, scores, -jnp.inf))
    return jnp.sum(xlogy(target, target) - target * jnp.where(allowed, predicted, 0))


def _softmax(logits: jax.Array, allowed: jax.Array) -> jax.Array:
    return jax.nn.softmax(jnp.where(allowed, logits, -jnp.inf))


def _dot(subscripts: str, a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.einsum(subscripts, a, b, preferred_element_type=jnp.float32)
