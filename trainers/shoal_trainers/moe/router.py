"""DeepSeek-V3's router: sigmoid affinities, a bias that steers the choice, and expert groups."""

import jax
import jax.numpy as jnp
from flax import nnx

from shoal_trainers.moe.config import ModelConfig
from shoal_trainers.moe.context import Context, Readings
from shoal_trainers.moe.layers import Matrix
from shoal_trainers.moe.sharding import on_each_device

BIAS = "e_score_correction_bias"


class Router(Matrix):
    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        super().__init__((config.n_routed_experts, config.hidden_size), config, rngs)
        self.config = config
        # Float32 whatever the weights are: bfloat16 would round its small steps away.
        self.e_score_correction_bias = nnx.Variable(jnp.zeros(config.n_routed_experts, jnp.float32))

    def __call__(self, x: jax.Array, context: Context) -> tuple[jax.Array, jax.Array, Readings]:
        """Each token's experts and their weights. Padding gets an expert that does not exist."""
        c = self.config
        logits = jnp.einsum("btd,ed->bte", x.astype(jnp.float32), self.whole(jnp.float32))
        affinity = jax.nn.sigmoid(logits)
        preference = jax.lax.stop_gradient(affinity) + self.e_score_correction_bias[...]
        choices = on_each_device(self._choose)(preference)
        choices = jnp.where(context.real[..., None], choices, c.n_routed_experts)

        picked = choices[..., None] == jnp.arange(c.n_routed_experts)
        weights = jnp.sum(jnp.where(picked, affinity[:, :, None], 0), -1)
        if c.norm_topk_prob:
            weights /= jnp.where(context.real, weights.sum(-1) + 1e-20, 1)[..., None]

        readings = {"load": picked.sum((1, 2))}
        if "balance" in context.wanted:
            readings["balance"] = self._imbalance(affinity, readings["load"], context.real)
        return choices, weights * c.routed_scaling_factor, readings

    def _choose(self, preference: jax.Array) -> jax.Array:
        c = self.config
        if c.topk_group < c.n_group:
            groups = preference.reshape(*preference.shape[:-1], c.n_group, -1)
            strength = jax.lax.top_k(groups, min(2, groups.shape[-1]))[0].sum(-1)
            best = jax.lax.top_k(strength, c.topk_group)[1]
            allowed = jnp.any(best[..., None] == jnp.arange(c.n_group), -2)
            preference = jnp.where(allowed[..., None], groups, -jnp.inf).reshape(preference.shape)
        return jax.lax.top_k(preference, c.num_experts_per_tok)[1]

    def _imbalance(self, affinity: jax.Array, load: jax.Array, real: jax.Array) -> jax.Array:
        """Each row's sequence-wise balance loss: 1 when even, 0 for an empty row."""
        c = self.config
        tokens = jnp.maximum(real.sum(-1, keepdims=True), 1)
        share = affinity / (affinity.sum(-1, keepdims=True) + 1e-20)
        mean_share = jnp.where(real[..., None], share, 0).sum(1) / tokens
        relative_load = load / tokens * (c.n_routed_experts / c.num_experts_per_tok)
        return jnp.sum(relative_load * mean_share, -1)


def rebalanced(bias: jax.Array, load: jax.Array, rate: float) -> jax.Array:
    """`bias + rate * sign(mean load - load)`, compared in integers so that ties are exact."""
    mean, remainder = jnp.divmod(load.sum(-1, keepdims=True), load.shape[-1])
    return bias + rate * jnp.sign(2 * (mean - load) + (remainder > 0))
