"""Loops over tiles of queries by keys, so that no array of length by length ever exists."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp

_Carry = TypeVar("_Carry")
WORD = 32
NEVER = -1e30  # a masked logit; finite, since a query may see nothing in a tile


class Span(NamedTuple):
    """The places in its row of the first and last keys that each query may see, [row, query]."""

    first: jax.Array
    last: jax.Array


class Sight(NamedTuple):
    """The keys that each query attends to: its span, and within it those whose bit is set."""

    span: Span
    bits: jax.Array | None = None  # [row, query, word, key of a block]; a bit for each block

    def of_block(self, block: jax.Array, size: int) -> jax.Array:
        """[row, query, key]"""
        if self.bits is not None:
            words = jax.lax.dynamic_index_in_dim(self.bits, block // WORD, 2, keepdims=False)
            return (words >> (block % WORD).astype(jnp.uint32)) & 1 == 1
        places = block * size + jnp.arange(size)
        return (self.span.first[..., None] <= places) & (places <= self.span.last[..., None])

    def over_blocks(
        self, visit: Callable[[jax.Array, _Carry], _Carry], start: _Carry, size: int
    ) -> _Carry:
        """Skips the blocks of keys that come before the queries' documents, or after them."""
        first, last = self.span.first.min() // size, self.span.last.max() // size
        return jax.lax.fori_loop(first, last + 1, visit, start)


def scan_queries(
    visit: Callable[[_Carry, Any], tuple[_Carry, Any]], carry: _Carry, per_query: Any, size: int
) -> tuple[_Carry, Any]:
    """`lax.scan` over chunks of [row, query, ...]. Zeros fill the last one up."""
    length = jax.tree.leaves(per_query)[0].shape[1]
    chunks = jax.tree.map(lambda array: in_blocks(array, min(size, length)), per_query)
    carry, outputs = jax.lax.scan(visit, carry, chunks)
    return carry, jax.tree.map(lambda array: from_blocks(array, length), outputs)


def in_blocks(array: jax.Array, size: int) -> jax.Array:
    """From [row, token, ...] to [block, row, token, ...]."""
    rows, length, *rest = array.shape
    padded = jnp.pad(array, [(0, 0), (0, -length % size), *[(0, 0)] * len(rest)])
    return padded.reshape(rows, -1, size, *rest).swapaxes(0, 1)


def from_blocks(array: jax.Array, length: int) -> jax.Array:
    blocks, rows, size, *rest = array.shape
    return array.swapaxes(0, 1).reshape(rows, blocks * size, *rest)[:, :length]


def add_to_block(blocks: jax.Array, block: jax.Array, values: jax.Array) -> jax.Array:
    return jax.lax.dynamic_update_index_in_dim(blocks, blocks[block] + values, block, 0)


def dot(subscripts: str, a: jax.Array, b: jax.Array) -> jax.Array:
    """Multiplies in the type of `b`, and adds up in float32."""
    return jnp.einsum(subscripts, a.astype(b.dtype), b, preferred_element_type=jnp.float32)
