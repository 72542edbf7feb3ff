"""Routers: which experts each token goes to, and how much each counts."""

import jax
import jax.numpy as jnp
from flax import nnx

from shoal_trainers.lm.config import DeepseekConfig, ModelConfig
from shoal_trainers.lm.model.context import Context, Readings
from shoal_trainers.lm.model.layers import Matrix
from shoal_trainers.lm.remat import kept

BIAS = "e_score_correction_bias"


class Router(Matrix):
    """Qwen3's: the top of a softmax."""

    scale = 1.0

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        super().__init__((config.experts, config.hidden_size), config, rngs)
        self.config = config

    def __call__(self, x: jax.Array, context: Context) -> tuple[jax.Array, jax.Array, Readings]:
        """Each token's experts and their gates. Padding gets an expert that does not exist."""
        c, sequence = self.config, context.devices.sequence
        real = context.shared_by(sequence).real
        operands = (array.astype(jnp.float32) for array in (x, self.weight[...]))
        logits = jnp.einsum("btd,ed->bte", *operands, precision="highest")
        affinity = self.affinity(kept("small", logits))
        preference = self.preference(jax.lax.stop_gradient(affinity))
        choices = jax.lax.top_k(preference, c.num_experts_per_tok)[1]
        choices = kept("small", jnp.where(real[..., None], choices, c.experts))

        picked = choices[..., None] == jnp.arange(c.experts)
        gates = jnp.sum(jnp.where(picked, affinity[:, :, None], 0), -1)
        if c.norm_topk_prob:
            gates /= jnp.where(real, gates.sum(-1) + 1e-20, 1)[..., None]

        readings = {"load": picked.sum((1, 2))}
        if "balance" in context.wanted:
            readings["balance"] = _imbalance(affinity, sequence.sum(readings["load"]), context.real)
        return choices, gates * self.scale, readings

    def affinity(self, logits: jax.Array) -> jax.Array:
        return jax.nn.softmax(logits)

    def preference(self, affinity: jax.Array) -> jax.Array:
        return affinity


class SigmoidRouter(Router):
    """DeepSeek-V3's: a bias steers the choice, which is limited to the best groups of experts."""

    def __init__(self, config: DeepseekConfig, rngs: nnx.Rngs) -> None:
        super().__init__(config, rngs)
        self.scale = config.routed_scaling_factor
        self.groups, self.best_groups = config.n_group, config.topk_group
        # Float32 whatever the weights are: bfloat16 would round its small steps away.
        self.e_score_correction_bias = nnx.Variable(jnp.zeros(config.experts, jnp.float32))

    def affinity(self, logits: jax.Array) -> jax.Array:
        return jax.nn.sigmoid(logits)

    def preference(self, affinity: jax.Array) -> jax.Array:
        biased = affinity + self.e_score_correction_bias[...]
        if self.best_groups == self.groups:
            return biased
        groups = biased.reshape(*biased.shape[:-1], self.groups, -1)
        strength = jax.lax.top_k(groups, min(2, groups.shape[-1]))[0].sum(-1)
        best = jax.lax.top_k(strength, self.best_groups)[1]
        allowed = jnp.any(best[..., None] == jnp.arange(self.groups), -2)
        return jnp.where(allowed[..., None], groups, -jnp.inf).reshape(biased.shape)


def _imbalance(affinity: jax.Array, load: jax.Array, real: jax.Array) -> jax.Array:
    """Each token's part of its row's sequence-wise balance loss, which is 1 when that is even."""
    relative_load = load * load.shape[-1] / jnp.maximum(load.sum(-1, keepdims=True), 1)
    share = affinity / (affinity.sum(-1, keepdims=True) + 1e-20)
    return jnp.sum(share * relative_load[:, None], -1) / jnp.maximum(real.sum(-1, keepdims=True), 1)


def rebalanced(bias: jax.Array, load: jax.Array, rate: float) -> jax.Array:
    """`bias + rate * sign(mean load - load)`, compared in integers so that ties are exact."""
    mean, remainder = jnp.divmod(load.sum(-1, keepdims=True), load.shape[-1])
    return bias + rate * jnp.sign(2 * (mean - load) + (remainder > 0))
