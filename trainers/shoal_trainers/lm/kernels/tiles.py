"""Helpers for kernels that work on one tile of queries by keys at a time."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

_Carry = TypeVar("_Carry")


def scan_queries(
    body: Callable[[_Carry, Any], tuple[_Carry, Any]], init: _Carry, per_query: Any, size: int
) -> tuple[_Carry, Any]:
    """Runs `lax.scan` over chunks of [batch, query, ...]. The last chunk is padded with zeros."""
    length = jax.tree.leaves(per_query)[0].shape[1]
    chunks = jax.tree.map(lambda array: to_blocks(array, min(size, length)), per_query)
    carry, outputs = jax.lax.scan(body, init, chunks)
    return carry, jax.tree.map(lambda array: from_blocks(array, length), outputs)


def to_blocks(array: jax.Array, size: int) -> jax.Array:
    """Pads and reshapes [batch, token, ...] to [block, batch, token, ...]."""
    batch, length, *rest = array.shape
    padded = jnp.pad(array, [(0, 0), (0, -length % size), *[(0, 0)] * len(rest)])
    return padded.reshape(batch, -1, size, *rest).swapaxes(0, 1)


def from_blocks(array: jax.Array, length: int) -> jax.Array:
    blocks, batch, size, *rest = array.shape
    return array.swapaxes(0, 1).reshape(batch, blocks * size, *rest)[:, :length]


def add_to_block(blocks: jax.Array, block: jax.Array, values: jax.Array) -> jax.Array:
    return jax.lax.dynamic_update_index_in_dim(blocks, blocks[block] + values, block, 0)


def dot(subscripts: str, a: jax.Array, b: jax.Array) -> jax.Array:
    """Multiplies in the dtype of `b`, and accumulates in float32."""
    return jnp.einsum(subscripts, a.astype(b.dtype), b, preferred_element_type=jnp.float32)
