"""The grouped matmul on TPUs, through JAX's megablox kernel."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas.ops.tpu import megablox


def grouped_matmul(
    x: jax.Array, weights: jax.Array, group_sizes: jax.Array, interpret: bool
) -> jax.Array:
    """Multiplies x [row, in] by weights [group, out, in]. Rows past the last group give zeros."""
    max_tile = 2048 // x.dtype.itemsize  # so that the tiles fit VMEM
    tile_m = 512 if len(x) >= 512 * len(group_sizes) else 128

    def tiling(m: int, k: int, n: int) -> tuple[int, int, int]:
        return tile_m, min(k, max_tile), min(n, max_tile)

    # The kernel leaves rows past the last group unwritten, in its output and in x's gradient.
    padded = jnp.pad(x, [(0, -len(x) % tile_m), (0, 0)])
    valid = jnp.arange(len(padded))[:, None] < group_sizes.sum()
    options: Any = {"tiling": tiling, "transpose_rhs": True, "interpret": interpret}
    y = megablox.gmm(jnp.where(valid, padded, 0), weights, group_sizes, x.dtype, **options)
    return jnp.where(valid, y, 0)[: len(x)]
