"""The zigzag order of tokens, which balances causal attention over the context-parallel ranks.

A sequence is cut into two chunks for each rank. Rank r gets the r-th chunk from the start and the
r-th from the end, so every rank's queries see equally many keys. A length that the chunks do not
divide keeps its order.
"""

from typing import TypeVar

import jax
import jax.numpy as jnp

_Tree = TypeVar("_Tree")


def is_balanced(length: int, ranks: int) -> bool:
    return ranks > 1 and length % (2 * ranks) == 0


def to_zigzag(tree: _Tree, ranks: int) -> _Tree:
    """Reorders arrays of [batch, token, ...], so that each rank's tokens are contiguous."""

    def reordered(array: jax.Array) -> jax.Array:
        if not is_balanced(array.shape[1], ranks):
            return array
        halves = array.reshape(len(array), 2, ranks, -1)
        return jnp.stack([halves[:, 0], jnp.flip(halves[:, 1], 1)], 2).reshape(array.shape)

    return jax.tree.map(reordered, tree)


def from_zigzag(tree: _Tree, ranks: int) -> _Tree:
    def restored(array: jax.Array) -> jax.Array:
        if not is_balanced(array.shape[1], ranks):
            return array
        pairs = array.reshape(len(array), ranks, 2, -1)
        return jnp.stack([pairs[:, :, 0], jnp.flip(pairs[:, :, 1], 1)], 1).reshape(array.shape)

    return jax.tree.map(restored, tree)
