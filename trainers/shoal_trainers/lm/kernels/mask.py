"""The attention mask, in a form that needs no array of sequence length by sequence length."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp

_Carry = TypeVar("_Carry")
WORD_BITS = 32
MASK_VALUE = -1e30  # finite, since all of a query's keys in one tile may be masked


class KeyRange(NamedTuple):
    """The indices of the first and last keys that each query may attend to, [batch, query]."""

    first: jax.Array
    last: jax.Array

    @classmethod
    def causal(cls, positions: jax.Array, window: int | None = None) -> "KeyRange":
        """Lets each token attend to its own document up to itself, within any sliding window."""
        index = jnp.broadcast_to(jnp.arange(positions.shape[1]), positions.shape)
        return cls(index - positions, index).within(window)

    def within(self, window: int | None) -> "KeyRange":
        """Keeps each query's last `window` keys."""
        if window is None:
            return self
        return KeyRange(jnp.maximum(self.first, self.last - (window - 1)), self.last)


class AttentionMask(NamedTuple):
    """A query attends to the keys in its range or, if there is a bitmask, to those that it sets."""

    key_range: KeyRange
    bitmask: jax.Array | None = None  # [batch, query, word, key in block], with a bit per block

    def of_block(self, block: jax.Array, size: int) -> jax.Array:
        """Returns the boolean mask for one block of keys, [batch, query, key]."""
        if self.bitmask is not None:
            word = block // WORD_BITS
            words = jax.lax.dynamic_index_in_dim(self.bitmask, word, 2, keepdims=False)
            return (words >> (block % WORD_BITS).astype(jnp.uint32)) & 1 == 1
        keys, (first, last) = block * size + jnp.arange(size), self.key_range
        return (first[..., None] <= keys) & (keys <= last[..., None])

    def loop_over_blocks(
        self, body: Callable[[jax.Array, _Carry], _Carry], init: _Carry, size: int
    ) -> _Carry:
        """Runs a `fori_loop` over the key blocks, skipping those outside every query's range."""
        first, last = self.key_range.first.min() // size, self.key_range.last.max() // size
        return jax.lax.fori_loop(first, last + 1, body, init)
