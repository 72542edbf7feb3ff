"""JAX's own Pallas kernels for TPU: megablox and splash attention."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas.ops.tpu import megablox
from jax.experimental.pallas.ops.tpu import splash_attention as splash

from shoal_trainers.lm.kernels.tiles import Span

LANES = 128


def grouped_matmul(
    x: jax.Array, weights: jax.Array, sizes: jax.Array, interpret: bool
) -> jax.Array:
    """x [row, in] by weights [group, out, in]. Rows past the last group give zeros."""
    side = 2048 // x.dtype.itemsize  # so that the tiles fit the vector memory
    height = 512 if len(x) >= 512 * len(sizes) else LANES

    def tiling(rows: int, inputs: int, outputs: int) -> tuple[int, int, int]:
        return height, min(inputs, side), min(outputs, side)

    # The kernel leaves rows past the last group unwritten, in its output and in x's gradient.
    padded = jnp.pad(x, [(0, -len(x) % height), (0, 0)])
    inside = jnp.arange(len(padded))[:, None] < sizes.sum()
    options: Any = {"tiling": tiling, "transpose_rhs": True, "interpret": interpret}
    y = megablox.gmm(jnp.where(inside, padded, 0), weights, sizes, x.dtype, **options)
    return jnp.where(inside, y, 0)[: len(x)]


def causal_attention(
    q: jax.Array, k: jax.Array, v: jax.Array, span: Span, interpret: bool
) -> tuple[jax.Array, jax.Array]:
    """As `blocked_attention`, for whole rows of a multiple of 128 tokens, and no window."""
    _, length, heads, _ = q.shape
    size = next(size for size in (512, 256, LANES) if length % size == 0)
    blocks = splash.BlockSizes(
        size, size, block_q_dkv=size, block_kv_dkv=size, block_q_dq=size, block_kv_dq=size
    )
    mask = splash.MultiHeadMask([splash.CausalMask((length, length))] * heads)
    documents = splash.SegmentIds(span.first, span.first)
    arrays = [array.swapaxes(1, 2) for array in (q, k, v)]

    def kernel(with_sums: bool) -> jax.stages.Wrapped:
        options = {"block_sizes": blocks, "save_residuals": with_sums, "interpret": interpret}
        options |= {"residual_checkpoint_name": "attention"}
        return jax.vmap(splash.make_splash_mha_single_device(mask, **options))

    # The form that gives the sums has no gradient. The compiler drops it if they are not used.
    _, (log_sums,) = kernel(True)(*jax.lax.stop_gradient(arrays), documents)
    return kernel(False)(*arrays, documents).swapaxes(1, 2), log_sums.swapaxes(1, 2)
