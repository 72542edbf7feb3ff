"""The pre-norm transformer decoder that all families share."""

from collections.abc import Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
from flax import nnx

from shoal_trainers.lm.architecture import ModelConfig, Stack
from shoal_trainers.lm.model import lora
from shoal_trainers.lm.model.block import Block, MtpModule
from shoal_trainers.lm.model.context import Aux, Context
from shoal_trainers.lm.model.layers import Embedding, Matrix, RMSNorm
from shoal_trainers.lm.model.stack import Runner
from shoal_trainers.lm.roles import Role


class Decoder(nnx.Module):
    """Consecutive layers of one kind are one `Block`, whose weights have a leading layer axis."""

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        def stacked_blocks(stack: Stack) -> Block:
            keys = jax.random.split(rngs.params(), len(stack.layers))
            kind = MtpModule if stack.mtp else Block
            return nnx.vmap(lambda key: kind(config, stack, nnx.Rngs(key)))(keys)

        self.config = config
        self.embed_tokens = Embedding(config, rngs)
        self.stacks = nnx.List(map(stacked_blocks, config.main_stacks))
        lora.check_targets(list(self.stacks), config)
        self.norm = RMSNorm(config.hidden_size, config, config.rms_norm_eps)
        tied, shape = config.tie_word_embeddings, (config.vocab_size, config.hidden_size)
        self.lm_head = None if tied else Matrix(shape, Role.LM_HEAD, config, rngs)
        # These come last, so that a seed gives the same main model with them and without.
        self.stacks.extend(stacked_blocks(stack) for stack in config.stacks if stack.mtp)

    def __call__(
        self, tokens: Sequence[jax.Array], context: Context, runner: Runner
    ) -> tuple[list[jax.Array], Aux]:
        """Takes the tokens of the main model, and then those of each MTP module that is to run.

        Returns the normalised hidden states of each, and the aux outputs stacked by layer.
        """
        embed = runner.gathered("embed_tokens", self.embed_tokens)
        x, topk, parts = embed(tokens[0]), None, list[Aux]()
        for n, stack in enumerate(self.config.main_stacks):
            x, aux = self._run_stack(n, x, replace(context, shared_topk=topk), runner)
            if stack.indexer == "source":  # such a stack has one layer
                topk = jax.tree.map(lambda array: array[0], aux[0].pop("topk"))
            parts += aux
        hidden = [self.norm(x)]
        for n, later_tokens in enumerate(tokens[1:], len(self.config.main_stacks)):
            x = jnp.concatenate([embed(later_tokens), hidden[-1]], -1)
            x, aux = self._run_stack(n, x, context, runner)
            hidden.append(jnp.split(x, 2, -1)[1])
            parts += aux
        names = sorted({name for aux in parts for name in aux})
        return hidden, {n: jnp.concatenate([aux[n] for aux in parts if n in aux]) for n in names}

    def head_inputs(self, normalised: jax.Array) -> jax.Array:
        """Returns what the head multiplies to give the logits."""
        return normalised * self.config.multipliers.logits

    def head(self, runner: Runner) -> jax.Array:
        """Returns the output projection, [vocabulary, hidden], in the compute dtype."""
        name = "lm_head" if self.lm_head else "embed_tokens"
        return runner.gathered(name, getattr(self, name)).weight[...].astype(self.config.dtype)

    def _run_stack(
        self, number: int, x: jax.Array, context: Context, runner: Runner
    ) -> tuple[jax.Array, list[Aux]]:
        stack = self.config.stacks[number]
        context = replace(
            context,
            key_range=context.key_range.within(stack.sliding_window),
            outputs=context.outputs | ({"topk"} if stack.indexer == "source" else set()),
            shared_topk=context.shared_topk if stack.indexer == "shared" else None,
        )
        return runner.run_stack(f"stacks.{number}", self.stacks[number], stack, x, context)
