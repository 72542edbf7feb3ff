"""The pre-norm transformer decoder that all families share."""

import jax
import jax.numpy as jnp
from flax import nnx

from shoal_trainers.lm.architecture import GqaSpec, MlaSpec, ModelConfig, Stack
from shoal_trainers.lm.model.context import Aux, Context
from shoal_trainers.lm.model.gqa import GroupedQueryAttention
from shoal_trainers.lm.model.layers import Embedding, FeedForward, Matrix, RMSNorm
from shoal_trainers.lm.model.mla import LatentAttention
from shoal_trainers.lm.model.moe import MixtureOfExperts
from shoal_trainers.lm.model.stack import Runner
from shoal_trainers.lm.roles import Role


class Block(nnx.Module):
    def __init__(self, config: ModelConfig, routed: bool, rngs: nnx.Rngs) -> None:
        self.input_layernorm = RMSNorm(config.hidden_size, config, config.rms_norm_eps)
        self.self_attn = _attention(config, rngs)
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config, config.rms_norm_eps)
        self.mlp = (
            MixtureOfExperts(config.moe, config, rngs)
            if routed
            else FeedForward(config.intermediate_size, config, rngs)
        )

    def __call__(self, x: jax.Array, context: Context) -> tuple[jax.Array, Aux]:
        with jax.named_scope("attention"):
            attention_out, aux = self.self_attn(self.input_layernorm(x), context)
        x += attention_out
        if isinstance(self.mlp, FeedForward):
            return x + self.mlp(self.post_attention_layernorm(x), context.groups), aux
        with jax.named_scope("experts"):
            moe_out, router_aux = self.mlp(self.post_attention_layernorm(x), context)
        return x + moe_out, aux | router_aux


class Decoder(nnx.Module):
    """Consecutive layers of one kind are one `Block`, whose weights have a leading layer axis."""

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        def stacked_blocks(stack: Stack) -> Block:
            keys = jax.random.split(rngs.params(), len(stack.layers))
            return nnx.vmap(lambda key: Block(config, stack.routed, nnx.Rngs(key)))(keys)

        self.config = config
        self.embed_tokens = Embedding(config, rngs)
        self.stacks = nnx.List(map(stacked_blocks, config.stacks))
        self.norm = RMSNorm(config.hidden_size, config, config.rms_norm_eps)
        tied, shape = config.tie_word_embeddings, (config.vocab_size, config.hidden_size)
        self.lm_head = None if tied else Matrix(shape, Role.LM_HEAD, config, rngs)

    def __call__(
        self, tokens: jax.Array, context: Context, runner: Runner
    ) -> tuple[jax.Array, Aux]:
        """Returns the hidden states before the final norm, and aux outputs stacked by layer."""
        x = runner.gathered("embed_tokens", self.embed_tokens)(tokens)
        parts: list[Aux] = []
        for n, stack in enumerate(self.config.stacks):
            x, aux = runner.run_stack(f"stacks.{n}", self.stacks[n], stack, x, context)
            parts += aux
        names = sorted({name for aux in parts for name in aux})
        return x, {name: jnp.concatenate([a[name] for a in parts if name in a]) for name in names}

    def head(self, runner: Runner) -> jax.Array:
        """Returns the output projection, [vocabulary, hidden], in the compute dtype."""
        name = "lm_head" if self.lm_head else "embed_tokens"
        return runner.gathered(name, getattr(self, name)).weight[...].astype(self.config.dtype)


def _attention(config: ModelConfig, rngs: nnx.Rngs) -> LatentAttention | GroupedQueryAttention:
    match config.attention:
        case MlaSpec() as spec:
            return LatentAttention(spec, config, rngs)
        case GqaSpec() as spec:
            return GroupedQueryAttention(spec, config, rngs)
