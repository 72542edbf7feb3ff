"""DeepSeek's lightning indexer, which predicts the keys that attention will want."""

import jax
import jax.numpy as jnp
from flax import nnx

from shoal_trainers.lm.config import DeepseekConfig
from shoal_trainers.lm.kernels.sparse.topk import Index
from shoal_trainers.lm.model.context import Context
from shoal_trainers.lm.model.layers import LayerNorm, Linear


class Indexer(nnx.Module):
    def __init__(self, config: DeepseekConfig, rngs: nnx.Rngs) -> None:
        assert config.q_lora_rank
        self.heads, self.head_dim = config.indexer_n_heads, config.indexer_head_dim
        self.wq_b = Linear(config.q_lora_rank, self.heads * self.head_dim, config, rngs)
        self.wk = Linear(config.hidden_size, self.head_dim, config, rngs)
        self.k_norm = LayerNorm(self.head_dim, config)
        self.weights_proj = Linear(config.hidden_size, self.heads, config, rngs)

    def __call__(self, x: jax.Array, query_latent: jax.Array, own: Context) -> Index:
        """For this device's queries, with the keys of their whole rows."""
        # Detached: the indexer's loss must not reach the main model.
        x, query_latent = jax.lax.stop_gradient((x, query_latent))
        queries = self.wq_b(query_latent).reshape(*x.shape[:2], self.heads, self.head_dim)
        with jax.default_matmul_precision("highest"):
            weights = self.weights_proj(x.astype(jnp.float32))
        return Index(
            queries=own.rotation.half_split(queries),
            weights=weights * (self.heads * self.head_dim) ** -0.5,
            keys=own.devices.sequence.gather(own.rotation.half_split(self.k_norm(self.wk(x))), 1),
        )
