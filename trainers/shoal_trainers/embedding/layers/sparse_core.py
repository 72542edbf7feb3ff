"""Gathers and scatter-adds of rows, on the SparseCore where a TPU has one.

The SparseCore cannot overwrite rows, so every change to a table is an addition.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

import jax
import numpy as np
from jax.experimental import compute_on

NO_ROW = np.int32(2**31 - 1)  # sorts last
LANES = 16  # the SparseCore takes ids in multiples of its vector's length

# JAX 0.10 has the newer signature under this name.
_compute_on: Any = getattr(compute_on, "compute_on2", compute_on.compute_on)


def _offloaded(function: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    on_tpu = _compute_on(
        function, compute_type="tpu_sparsecore", out_memory_spaces=jax.memory.Space.Device
    )

    @wraps(function)
    def anywhere(*arrays: jax.Array) -> jax.Array:
        return jax.lax.platform_dependent(*arrays, tpu=on_tpu, default=function)

    return anywhere


@_offloaded
def take(array: jax.Array, rows: jax.Array) -> jax.Array:
    """`NO_ROW` gives some row, which the caller must ignore."""
    return array.at[rows].get(mode="clip", wrap_negative_indices=False)


@_offloaded
def add(array: jax.Array, rows: jax.Array, values: jax.Array) -> jax.Array:
    """Values for `NO_ROW` are dropped."""
    return array.at[rows].add(values, mode="drop", wrap_negative_indices=False)
