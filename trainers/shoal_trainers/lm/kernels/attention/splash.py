"""Flash attention on TPUs, through JAX's splash attention kernel."""

import jax
from jax.experimental.pallas.ops.tpu import splash_attention as splash

from shoal_trainers.lm.kernels.mask import KeyRange


def splash_attention(
    q: jax.Array, k: jax.Array, v: jax.Array, key_range: KeyRange, interpret: bool
) -> tuple[jax.Array, jax.Array]:
    """Returns the output and `lse` for whole sequences of a multiple of 128 tokens.

    The mask is causal within each document. Sliding windows are not supported.
    """
    _, length, heads, _ = q.shape
    size = next(size for size in (512, 256, 128) if length % size == 0)
    blocks = splash.BlockSizes(
        size, size, block_q_dkv=size, block_kv_dkv=size, block_q_dq=size, block_kv_dq=size
    )
    mask = splash.MultiHeadMask([splash.CausalMask((length, length))] * heads)
    segment_ids = splash.SegmentIds(key_range.first, key_range.first)
    qkv = [array.swapaxes(1, 2) for array in (q, k, v)]

    def kernel(with_lse: bool) -> jax.stages.Wrapped:
        options = {"block_sizes": blocks, "save_residuals": with_lse, "interpret": interpret}
        options |= {"residual_checkpoint_name": "attention"}
        return jax.vmap(splash.make_splash_mha_single_device(mask, **options))

    # The variant that returns `lse` has no gradient. XLA removes it if `lse` is not used.
    _, (lse,) = kernel(with_lse=True)(*jax.lax.stop_gradient(qkv), segment_ids)
    return kernel(with_lse=False)(*qkv, segment_ids).swapaxes(1, 2), lse.swapaxes(1, 2)
