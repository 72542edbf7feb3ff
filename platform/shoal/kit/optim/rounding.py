"""Stochastic rounding to bfloat16, which keeps small updates on average (arXiv:2010.06192).

An element's random bits depend on the key and on its index in the whole array, so replicas agree
and the mesh makes no difference.
"""

import zlib
from collections.abc import Sequence
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from shoal.job.optimizer import Optimizer as OptimizerConfig

_DROPPED = np.uint32(0xFFFF)  # the bits of a float32 that bfloat16 lacks


def rounding_seeds(
    settings: OptimizerConfig, name: str, weight: jax.Array, count: jax.Array
) -> list[jax.Array]:
    """Returns none unless the weight or its moments are to be rounded stochastically."""
    has_bfloat16 = weight.dtype == jnp.bfloat16 or settings.moment_dtype == "bfloat16"
    if settings.rounding == "nearest" or not has_bfloat16:
        return []
    key = jax.random.fold_in(jax.random.key(zlib.crc32(name.encode())), count)
    return index_seeds(key, weight.shape)


def updated(
    old: jax.Array, new: jax.Array, seeds: Sequence[jax.Array], finite: Any, is_moment: bool = False
) -> jax.Array:
    """Rounds `new` to the type of `old`, which stays if the step was not finite."""
    if seeds and old.dtype == jnp.bfloat16:
        # A weight takes the low half of the random bits, and its moments the high half.
        new = round_stochastically(new, random_bits(seeds, new) >> 16 * is_moment)
    return jnp.where(finite, new.astype(old.dtype), old)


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
