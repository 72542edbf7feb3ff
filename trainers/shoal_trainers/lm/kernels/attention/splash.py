"""Flash attention on TPUs, through JAX's splash attention kernel."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas.ops.tpu import splash_attention as splash

from shoal_trainers.lm.kernels.mask import KeyRange


def splash_attention(
    q: jax.Array, k: jax.Array, v: jax.Array, key_range: KeyRange, interpret: bool
) -> tuple[jax.Array, jax.Array]:
    """Returns the output and `lse`. The mask is causal within each document, with no window.

    The queries are a whole sequence, or two of the equal chunks into which context parallelism
    cuts it. Either must be a multiple of 128 tokens.
    """
    chunks = 1 if q.shape[1] == k.shape[1] else 2
    key_documents = _documents_of_keys(key_range.first, k.shape[1])
    parts = zip(*(jnp.split(array, chunks, 1) for array in (q, *key_range)), strict=True)
    results = [
        _attend_chunk(chunk, k, v, splash.SegmentIds(first, key_documents), last[0, 0], interpret)
        for chunk, first, last in parts
    ]
    return jax.tree.map(lambda *arrays: jnp.concatenate(arrays, 1), *results)


def _attend_chunk(
    q: jax.Array, k: jax.Array, v: jax.Array, segment_ids: Any, start: jax.Array, interpret: bool
) -> tuple[jax.Array, jax.Array]:
    (_, queries, heads, _), keys = q.shape, k.shape[1]
    size = next(size for size in (512, 256, 128) if queries % size == 0)
    blocks = splash.BlockSizes(
        size, size, block_q_dkv=size, block_kv_dkv=size, block_q_dq=size, block_kv_dq=size
    )
    mask = splash.MultiHeadMask([splash.CausalMask((keys, keys))] * heads)
    qkv = [array.swapaxes(1, 2) for array in (q, k, v)]

    def rows_of_chunk(table: jax.Array) -> jax.Array:
        """The mask's tables are [head, block of queries, block of keys], or [query]."""
        axis, scale = (1, size) if table.ndim == 3 else (0, 1)
        return jax.lax.dynamic_slice_in_dim(table, start // scale, queries // scale, axis)

    def kernel(with_lse: bool) -> jax.stages.Wrapped:
        whole = splash.make_splash_mha(
            mask,
            block_sizes=blocks,
            head_shards=1,
            q_seq_shards=keys // queries,
            save_residuals=with_lse,
            residual_checkpoint_name="attention",
            interpret=interpret,
        )
        return jax.vmap(whole if queries == keys else jax.tree.map(rows_of_chunk, whole))

    # The variant that returns `lse` has no gradient. XLA removes it if `lse` is not used.
    _, (lse,) = kernel(with_lse=True)(*jax.lax.stop_gradient(qkv), segment_ids)
    return kernel(with_lse=False)(*qkv, segment_ids).swapaxes(1, 2), lse.swapaxes(1, 2)


def _documents_of_keys(first: jax.Array, keys: int) -> jax.Array:
    """Names each key's document by its first token, as far as these queries can tell them apart."""
    if first.shape[1] == keys:
        return first
    starts = jax.vmap(lambda row: jnp.full(keys, -1).at[row].set(row))(first)
    return jax.lax.cummax(starts, 1)
