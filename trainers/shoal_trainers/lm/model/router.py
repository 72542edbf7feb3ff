"""The top-k router, which picks each token's experts and their gates, and its load balancing."""

import jax
import jax.numpy as jnp
from flax import nnx

from shoal_trainers.lm.architecture import ModelConfig, MoeSpec
from shoal_trainers.lm.model.context import Aux, Context
from shoal_trainers.lm.model.layers import Matrix
from shoal_trainers.lm.remat import checkpoint_name
from shoal_trainers.lm.roles import Role

_SCORING = {"softmax": jax.nn.softmax, "sigmoid": jax.nn.sigmoid}


class Router(Matrix):
    def __init__(self, spec: MoeSpec, config: ModelConfig, rngs: nnx.Rngs) -> None:
        super().__init__((spec.num_experts, config.hidden_size), Role.ROUTER, config, rngs)
        self.spec = spec
        if spec.router_bias:
            # It is always float32, since bfloat16 would round its small updates away.
            zeros = jnp.zeros(spec.num_experts, jnp.float32)
            self.e_score_correction_bias = nnx.Variable(zeros, role=Role.ROUTER_BIAS)

    def __call__(self, x: jax.Array, context: Context) -> tuple[jax.Array, jax.Array, Aux]:
        """Returns each token's expert ids and gates. Padding gets the id `num_experts`."""
        spec, sequence = self.spec, context.groups.sequence
        token_mask = context.local_shard(sequence).token_mask
        operands = (array.astype(jnp.float32) for array in (x, self.weight[...]))
        logits = jnp.einsum("btd,ed->bte", *operands, precision="highest")
        scores = _SCORING[spec.scoring](checkpoint_name(logits, "small"))
        _, ids = jax.lax.top_k(self._selection_scores(jax.lax.stop_gradient(scores)), spec.top_k)
        ids = checkpoint_name(jnp.where(token_mask[..., None], ids, spec.num_experts), "small")

        one_hot = ids[..., None] == jnp.arange(spec.num_experts)
        gates = jnp.sum(jnp.where(one_hot, scores[:, :, None], 0), -1)
        if spec.normalize_gates:
            gates /= jnp.where(token_mask, gates.sum(-1) + 1e-20, 1)[..., None]

        aux = {"load": one_hot.sum((1, 2))}
        if "balance" in context.outputs:
            aux["balance"] = _balance_loss(scores, sequence.psum(aux["load"]), context.token_mask)
        return ids, gates * spec.gate_scale, aux

    def _selection_scores(self, scores: jax.Array) -> jax.Array:
        """Applies DeepSeek-V3's bias and group limit, which steer the choice but not the gates."""
        spec = self.spec
        if spec.router_bias:
            scores += self.e_score_correction_bias[...]
        if spec.topk_groups == spec.num_groups:
            return scores
        grouped = scores.reshape(*scores.shape[:-1], spec.num_groups, -1)
        group_scores = jax.lax.top_k(grouped, min(2, grouped.shape[-1]))[0].sum(-1)
        _, best_groups = jax.lax.top_k(group_scores, spec.topk_groups)
        group_mask = jnp.any(best_groups[..., None] == jnp.arange(spec.num_groups), -2)
        return jnp.where(group_mask[..., None], grouped, -jnp.inf).reshape(scores.shape)


def _balance_loss(scores: jax.Array, load: jax.Array, token_mask: jax.Array) -> jax.Array:
    """Returns each token's term of the sequence-wise balance loss, which is 1 at an even load."""
    relative_load = load * load.shape[-1] / jnp.maximum(load.sum(-1, keepdims=True), 1)
    probs = scores / (scores.sum(-1, keepdims=True) + 1e-20)
    terms = jnp.sum(probs * relative_load[:, None], -1)
    return terms / jnp.maximum(token_mask.sum(-1, keepdims=True), 1)


def update_bias(bias: jax.Array, load: jax.Array, rate: float) -> jax.Array:
    """Returns `bias + rate * sign(mean load - load)`, for auxiliary-loss-free load balancing."""
    # The comparison is in integers, so that ties are exact.
    mean, remainder = jnp.divmod(load.sum(-1, keepdims=True), load.shape[-1])
    return bias + rate * jnp.sign(2 * (mean - load) + (remainder > 0))
