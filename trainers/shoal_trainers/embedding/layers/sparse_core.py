"""Gathers and scatter-adds of table rows, which run on the SparseCore if a TPU has one.

The SparseCore cannot overwrite rows, so every change to a table is an addition. Only this module
uses JAX's experimental `compute_on`, and test_sparse_core_internals.py notices if that changes.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

import jax
import numpy as np
from jax.experimental import compute_on

NO_ROW = np.int32(2**31 - 1)  # a padding index, which sorts last
LANES = 16  # the SparseCore takes ids in multiples of its vector length

# JAX 0.10 has the newer signature under this name.
_compute_on: Any = getattr(compute_on, "compute_on2", compute_on.compute_on)


def round_to_lanes(count: int) -> int:
    return -(-count // LANES) * LANES


def _offloaded(function: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    on_tpu = _compute_on(
        function, compute_type="tpu_sparsecore", out_memory_spaces=jax.memory.Space.Device
    )

    @wraps(function)
    def on_any_platform(*arrays: jax.Array) -> jax.Array:
        return jax.lax.platform_dependent(*arrays, tpu=on_tpu, default=function)

    return on_any_platform


@_offloaded
def gather(array: jax.Array, rows: jax.Array) -> jax.Array:
    """Returns `array[rows]`. `NO_ROW` reads an arbitrary row, which the caller must ignore."""
    return array.at[rows].get(mode="clip", wrap_negative_indices=False)


@_offloaded
def scatter_add(array: jax.Array, rows: jax.Array, values: jax.Array) -> jax.Array:
    """Adds `values` to those rows of `array`, dropping the values for `NO_ROW`."""
    return array.at[rows].add(values, mode="drop", wrap_negative_indices=False)
