"""The lightning indexer's scores, I[t, s] = sum_j w[t, j] * relu(q[t, j] . k[s]).

Dimensions: b batch, t query, s key, j indexer head, d head_dim.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from shoal_trainers.lm.kernels.mask import AttentionMask, KeyRange
from shoal_trainers.lm.kernels.tiles import dot


class IndexerProjections(NamedTuple):
    """The indexer's outputs, from which kernels compute the scores one tile at a time."""

    queries: jax.Array  # [b, t, j, d]
    weights: jax.Array  # [b, t, j]
    keys: jax.Array  # [b, s, d], or [b, t, s, d] once gathered for each query

    def scores(self) -> jax.Array:
        # A matmul, since at batch size 1 XLA's CPU backend fuses a plain sum into a slow kernel.
        return jnp.einsum("btj,btjs->bts", self.weights, self._head_scores(), precision="highest")

    def vjp(self, d_scores: jax.Array) -> "IndexerProjections":
        """Returns the gradients. Autodiff would transpose the largest array to get them."""
        head_scores, shared_keys = self._head_scores(), self.keys.ndim == 3
        d_heads = jnp.where(head_scores > 0, self.weights[..., None] * d_scores[:, :, None], 0)
        d_heads = d_heads.astype(self.keys.dtype)
        return IndexerProjections(
            dot("btjs,bsd->btjd" if shared_keys else "btjs,btsd->btjd", d_heads, self.keys),
            jnp.einsum("btjs,bts->btj", head_scores, d_scores, precision="highest"),
            dot("btjd,btjs->bds", self.queries, d_heads).mT
            if shared_keys
            else dot("btjs,btjd->btsd", d_heads, self.queries),
        )

    def _head_scores(self) -> jax.Array:
        keys = "bsd" if self.keys.ndim == 3 else "btsd"
        return jax.nn.relu(dot(f"btjd,{keys}->btjs", self.queries, self.keys))


def tiled_scores(indexer: IndexerProjections, key_range: KeyRange, tile_size: int) -> jax.Array:
    """Returns [b, t, s], with -inf for keys out of range. The tile size must divide the keys."""
    mask = AttentionMask(key_range)

    def fill(block: jax.Array, scores: jax.Array) -> jax.Array:
        keys = jax.lax.dynamic_slice_in_dim(indexer.keys, block * tile_size, tile_size, 1)
        tile = indexer._replace(keys=keys).scores()
        tile = jnp.where(tile == 0, 0.0, tile)  # 0.0 and -0.0 are a tie
        tile = jnp.where(mask.of_block(block, tile_size), tile, -jnp.inf)
        return jax.lax.dynamic_update_slice_in_dim(scores, tile, block * tile_size, 2)

    masked = jnp.full((*indexer.weights.shape[:2], indexer.keys.shape[1]), -jnp.inf)
    return mask.loop_over_blocks(fill, masked, tile_size)
