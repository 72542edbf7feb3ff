"""DeepSeek's lightning indexer, which cheaply predicts the keys that attention weights most."""

from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx

from shoal_trainers.lm.architecture import IndexerSpec, ModelConfig
from shoal_trainers.lm.kernels.sparse.scores import IndexerProjections
from shoal_trainers.lm.model.context import Context
from shoal_trainers.lm.model.layers import LayerNorm, Linear
from shoal_trainers.lm.model.rope import apply_rotary, apply_rotary_interleaved
from shoal_trainers.lm.roles import Role


class Indexer(nnx.Module):
    def __init__(
        self, spec: IndexerSpec, q_latent_size: int, config: ModelConfig, rngs: nnx.Rngs
    ) -> None:
        self.spec = spec
        linear = partial(Linear, config=config, rngs=rngs)
        self.wq_b = linear(q_latent_size, spec.num_heads * spec.head_dim, Role.INDEXER_QK)
        self.wk = linear(config.hidden_size, spec.head_dim, Role.INDEXER_QK)
        self.k_norm = LayerNorm(spec.head_dim, Role.INDEXER_NORM, config)
        self.weights_proj = linear(config.hidden_size, spec.num_heads, Role.INDEXER_HEAD_WEIGHTS)

    def __call__(self, x: jax.Array, q_latent: jax.Array, local: Context) -> IndexerProjections:
        """Returns the queries of this device's tokens, and the keys of their whole sequences."""
        heads, head_dim = self.spec.num_heads, self.spec.head_dim
        # The inputs are detached, since the indexer's loss must not train the main model.
        x, q_latent = jax.lax.stop_gradient((x, q_latent))
        q = self.wq_b(q_latent).reshape(*x.shape[:2], heads, head_dim)
        with jax.default_matmul_precision("highest"):
            weights = self.weights_proj(x.astype(jnp.float32))
        rotate = apply_rotary_interleaved if self.spec.rope_interleave else apply_rotary
        assert local.indexer_rotary
        q, weights = rotate(q, local.indexer_rotary), weights * (heads * head_dim) ** -0.5
        k = rotate(self.k_norm(self.wk(x)), local.indexer_rotary)
        return IndexerProjections(q, weights, local.groups.whole_sequences(k))
