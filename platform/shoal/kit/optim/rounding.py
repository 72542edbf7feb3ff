"""Stochastic rounding to bfloat16, which keeps small updates on average (arXiv:2010.06192).

An element's random bits depend on the key and on its index in the whole array, so replicas agree
and the mesh makes no difference.
"""

from collections.abc import Sequence
from functools import reduce

import jax
import jax.numpy as jnp
import numpy as np

_DROPPED = np.uint32(0xFFFF)  # the bits of a float32 that bfloat16 lacks


def index_seeds(key: jax.Array, shape: Sequence[int]) -> list[jax.Array]:
    """Draws a seed for each index of each dimension, as arrays that broadcast to `shape`."""
    keys = jax.random.split(key, len(shape) + 1)
    shapes = [[n if d == axis else 1 for d, n in enumerate(shape)] for axis in range(len(keys))]
    return [jax.random.bits(*pair, jnp.uint32) for pair in zip(keys, shapes, strict=True)]


def random_bits(seeds: Sequence[jax.Array], like: jax.Array) -> jax.Array:
    """Mixes each element's seeds with MurmurHash3's finalizer.

    Unlike `jax.random.bits` of the whole shape, this is cheap, fuses into the update, and works on
    any slice of the array.
    """
    bits = reduce(jnp.add, seeds, jnp.zeros_like(like, jnp.uint32))
    for shift, multiplier in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        bits = (bits ^ bits >> shift) * np.uint32(multiplier)
    return bits ^ bits >> 16


def round_stochastically(values: jax.Array, bits: jax.Array) -> jax.Array:
    """Rounds float32 to either neighbour in bfloat16, with no bias. It uses the low 16 `bits`."""
    raised = jax.lax.bitcast_convert_type(values, jnp.uint32) + (bits & _DROPPED)
    rounded = jax.lax.bitcast_convert_type(raised & ~_DROPPED, jnp.float32)
    return jnp.where(jnp.isfinite(values), rounded, values).astype(jnp.bfloat16)
