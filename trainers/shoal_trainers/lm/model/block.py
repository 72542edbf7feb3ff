"""The decoder's layer, and the multi-token prediction (MTP) module that is built around one."""

from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx

from shoal_trainers.lm.architecture import GqaSpec, MlaSpec, ModelConfig, Stack
from shoal_trainers.lm.model import lora
from shoal_trainers.lm.model.context import Aux, Context
from shoal_trainers.lm.model.gqa import GroupedQueryAttention
from shoal_trainers.lm.model.layers import FeedForward, Linear, RMSNorm
from shoal_trainers.lm.model.mla import LatentAttention
from shoal_trainers.lm.model.moe import MixtureOfExperts
from shoal_trainers.lm.roles import Role


class Block(nnx.Module):
    def __init__(self, config: ModelConfig, stack: Stack, rngs: nnx.Rngs) -> None:
        self.residual_multiplier = config.multipliers.residual
        self.input_layernorm = RMSNorm(config.hidden_size, config, config.rms_norm_eps)
        self.self_attn = _attention(config, stack, rngs)
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config, config.rms_norm_eps)
        self.mlp = (
            MixtureOfExperts(config.moe, config, rngs)
            if stack.routed
            else FeedForward(config.intermediate_size, config, rngs)
        )
        if config.lora and not stack.mtp:
            for projection in lora.targeted(self, config):
                projection.add_adapter(config.lora, rngs)

    def __call__(self, x: jax.Array, context: Context) -> tuple[jax.Array, Aux]:
        with jax.named_scope("attention"):
            y, aux = self.self_attn(self.input_layernorm(x), context)
        x += y * self.residual_multiplier
        if isinstance(self.mlp, FeedForward):
            y = self.mlp(self.post_attention_layernorm(x), context.groups)
        else:
            with jax.named_scope("experts"):
                y, router_aux = self.mlp(self.post_attention_layernorm(x), context)
            aux |= router_aux
        return x + y * self.residual_multiplier, aux


class MtpModule(Block):
    """DeepSeek-V3's (arXiv:2412.19437, section 2.2). It shares the embedding and the head."""

    def __init__(self, config: ModelConfig, stack: Stack, rngs: nnx.Rngs) -> None:
        super().__init__(config, stack, rngs)
        hidden = config.hidden_size
        norm = partial(RMSNorm, hidden, config, config.rms_norm_eps)
        self.enorm, self.hnorm, self.shared_head = norm(), norm(), nnx.Dict(norm=norm())
        self.eh_proj = Linear(2 * hidden, hidden, Role.MTP_PROJECTION, config, rngs)

    def __call__(self, x: jax.Array, context: Context) -> tuple[jax.Array, Aux]:
        """`x` is the later token's embedding, joined to the hidden state. So is the output."""
        embedding, hidden = jnp.split(x, 2, -1)
        merged = self.eh_proj(jnp.concatenate([self.enorm(embedding), self.hnorm(hidden)], -1))
        hidden, aux = super().__call__(merged, context)
        return jnp.concatenate([embedding, self.shared_head.norm(hidden)], -1), aux


def _attention(
    config: ModelConfig, stack: Stack, rngs: nnx.Rngs
) -> LatentAttention | GroupedQueryAttention:
    indexer = None if stack.indexer == "shared" else config.indexer
    match config.attention:
        case MlaSpec() as spec:
            return LatentAttention(spec, indexer, config, rngs)
        case GqaSpec() as spec:
            return GroupedQueryAttention(spec, indexer, config, rngs)
