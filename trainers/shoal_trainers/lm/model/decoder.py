"""The pre-norm transformer decoder that all families share."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from flax import nnx

from shoal_trainers.lm.architecture import GqaSpec, MlaSpec, ModelConfig, Stack
from shoal_trainers.lm.model import lora
from shoal_trainers.lm.model.context import Aux, Context
from shoal_trainers.lm.model.gqa import GroupedQueryAttention
from shoal_trainers.lm.model.layers import Embedding, FeedForward, Matrix, RMSNorm
from shoal_trainers.lm.model.mla import LatentAttention
from shoal_trainers.lm.model.moe import MixtureOfExperts
from shoal_trainers.lm.model.stack import Runner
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
        if config.lora:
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


class Decoder(nnx.Module):
    """Consecutive layers of one kind are one `Block`, whose weights have a leading layer axis."""

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        def stacked_blocks(stack: Stack) -> Block:
            keys = jax.random.split(rngs.params(), len(stack.layers))
            return nnx.vmap(lambda key: Block(config, stack, nnx.Rngs(key)))(keys)

        self.config = config
        self.embed_tokens = Embedding(config, rngs)
        self.stacks = nnx.List(map(stacked_blocks, config.stacks))
        lora.check_targets(list(self.stacks), config)
        self.norm = RMSNorm(config.hidden_size, config, config.rms_norm_eps)
        tied, shape = config.tie_word_embeddings, (config.vocab_size, config.hidden_size)
        self.lm_head = None if tied else Matrix(shape, Role.LM_HEAD, config, rngs)

    def __call__(
        self, tokens: jax.Array, context: Context, runner: Runner
    ) -> tuple[jax.Array, Aux]:
        """Returns the hidden states before the final norm, and aux outputs stacked by layer."""
        x = runner.gathered("embed_tokens", self.embed_tokens)(tokens)
        parts: list[Aux] = []
        topk = None
        for n, stack in enumerate(self.config.stacks):
            in_stack = replace(
                context,
                key_range=context.key_range.within(stack.sliding_window),
                outputs=context.outputs | ({"topk"} if stack.indexer == "source" else set()),
                shared_topk=topk if stack.indexer == "shared" else None,
            )
            x, aux = runner.run_stack(f"stacks.{n}", self.stacks[n], stack, x, in_stack)
            if stack.indexer == "source":  # such a stack has one layer
                topk = jax.tree.map(lambda array: array[0], aux[0].pop("topk"))
            parts += aux
        names = sorted({name for aux in parts for name in aux})
        return x, {name: jnp.concatenate([a[name] for a in parts if name in a]) for name in names}

    def head_inputs(self, hidden: jax.Array) -> jax.Array:
        """Returns what the head multiplies to give the logits."""
        return self.norm(hidden) * self.config.multipliers.logits

    def head(self, runner: Runner) -> jax.Array:
        """Returns the output projection, [vocabulary, hidden], in the compute dtype."""
        name = "lm_head" if self.lm_head else "embed_tokens"
        return runner.gathered(name, getattr(self, name)).weight[...].astype(self.config.dtype)


def _attention(
    config: ModelConfig, stack: Stack, rngs: nnx.Rngs
) -> LatentAttention | GroupedQueryAttention:
    indexer = None if stack.indexer == "shared" else config.indexer
    match config.attention:
        case MlaSpec() as spec:
            return LatentAttention(spec, indexer, config, rngs)
        case GqaSpec() as spec:
            return GroupedQueryAttention(spec, indexer, config, rngs)
