"""Each head's largest attention logit, which QK-clip needs and no attention kernel returns.

The result is [batch, head], and never below 0.
"""

from typing import Any

import jax
import jax.numpy as jnp

from shoal_trainers.lm.kernels.attention.flash_xla import by_kv_head, kv_blocks, tile_logits
from shoal_trainers.lm.kernels.mask import AttentionMask
from shoal_trainers.lm.kernels.tiles import scan_queries


def max_logits(
    q: jax.Array, k: jax.Array, mask: AttentionMask, token_mask: jax.Array, tile_size: int
) -> jax.Array:
    keys = kv_blocks(k, tile_size)

    def add_chunk(highest: jax.Array, chunk: Any) -> Any:
        q, mask, token_mask = chunk
        q = by_kv_head(q, k.shape[2])

        def add_block(block: jax.Array, highest: jax.Array) -> jax.Array:
            allowed = mask.of_block(block, tile_size) & token_mask[..., None]
            logits = tile_logits(q, keys[block], allowed)
            return jnp.maximum(highest, logits.max((-2, -1)).reshape(highest.shape))

        return mask.loop_over_blocks(add_block, highest, tile_size), None

    init = jnp.zeros((len(q), q.shape[2]))
    return scan_queries(add_chunk, init, (q, mask, token_mask), tile_size)[0]
