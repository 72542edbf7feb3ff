"""The decoder, on one device's tokens. Consecutive layers of one kind are stored as one stack."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from shoal.job.memory import MemoryPolicy
from shoal.kit.nnx_state import dotted
from shoal_trainers.lm.config import DeepseekConfig, ModelConfig, Qwen3Config, Stack, runs
from shoal_trainers.lm.model.context import Context, Readings
from shoal_trainers.lm.model.gqa import GroupedQueryAttention
from shoal_trainers.lm.model.layers import Embedding, FeedForward, Matrix, RMSNorm
from shoal_trainers.lm.model.mla import LatentAttention
from shoal_trainers.lm.model.moe import MixtureOfExperts
from shoal_trainers.lm.model.pipeline import pipelined
from shoal_trainers.lm.parallel.sharding import Placement
from shoal_trainers.lm.remat import keeping, kept

_Module = TypeVar("_Module", bound=nnx.Module)
_ATTENTION: dict[type, type] = {DeepseekConfig: LatentAttention, Qwen3Config: GroupedQueryAttention}


class Block(nnx.Module):
    def __init__(self, config: ModelConfig, routed: bool, rngs: nnx.Rngs) -> None:
        self.input_layernorm = RMSNorm(config.hidden_size, config, config.rms_norm_eps)
        self.self_attn = _ATTENTION[type(config)](config, rngs)
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config, config.rms_norm_eps)
        self.mlp = (
            MixtureOfExperts(config, rngs)
            if routed
            else FeedForward(config.intermediate_size, config, rngs)
        )

    def __call__(self, x: jax.Array, context: Context) -> tuple[jax.Array, Readings]:
        with jax.named_scope("attention"):
            attended, readings = self.self_attn(self.input_layernorm(x), context)
        x += attended
        if isinstance(self.mlp, FeedForward):
            return x + self.mlp(self.post_attention_layernorm(x), context.devices), readings
        with jax.named_scope("experts"):
            mixed, routing = self.mlp(self.post_attention_layernorm(x), context)
        return x + mixed, readings | routing


class Decoder(nnx.Module):
    """Holds shards of the weights, and gathers each part's just before it runs."""

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        def stack(stack: Stack) -> Block:
            keys = jax.random.split(rngs.params(), len(stack.layers))
            return nnx.vmap(lambda key: Block(config, stack.routed, nnx.Rngs(key)))(keys)

        table = (config.vocab_size, config.hidden_size)
        self.config = config
        self.embed_tokens = Embedding(table, config, rngs)
        self.stacks = nnx.List(map(stack, config.stacks))
        self.norm = RMSNorm(config.hidden_size, config, config.rms_norm_eps)
        self.lm_head = None if config.tie_word_embeddings else Matrix(table, config, rngs)

    def __call__(
        self,
        tokens: jax.Array,
        context: Context,
        placement: Placement,
        trains: Mapping[str, np.ndarray],
        savings: MemoryPolicy,
    ) -> tuple[jax.Array, Readings]:
        """The last hidden states, and readings stacked over the layers that give them.

        `trains` says, for the arrays that train at all, in which of their layers they do.
        """

        def layer(name: str, context: Context, x: jax.Array, block: Block) -> tuple:
            def gather_and_run(x: jax.Array, block: Block, context: Context) -> tuple:
                return _changed(block, name, placement.gathered)(kept("input", x), context)

            return keeping(savings, gather_and_run)(x, block, context)

        x, readings = _changed(self.embed_tokens, "embed_tokens", placement.gathered)(tokens), []
        for number, (layers, routed) in enumerate(self.config.stacks):
            name, stack, stages = f"stacks.{number}", self.stacks[number], context.devices.pipeline
            if routed and stages.size > 1:
                slots = _changed(stack, name, partial(placement.staged, stages=stages))
                x, read = pipelined(partial(layer, name), slots, len(layers), x, context)
                readings.append(read)
            else:
                for run in _runs_frozen_alike(stack, name, trains):
                    x, read = jax.lax.scan(partial(layer, name, context), x, run)
                    readings.append(read)
        names = sorted({name for read in readings for name in read})
        return x, {n: jnp.concatenate([read[n] for read in readings if n in read]) for n in names}

    def head(self, placement: Placement) -> jax.Array:
        name = "lm_head" if self.lm_head else "embed_tokens"
        matrix = _changed(getattr(self, name), name, placement.gathered)
        return matrix.weight[...].astype(self.config.dtype)


def _changed(module: _Module, name: str, change: Callable[[str, jax.Array], jax.Array]) -> _Module:
    """A copy in which each array is `change(its path in the model, it)`."""
    graph, state = nnx.split(module)
    changed = nnx.map_state(lambda path, v: v.replace(change(dotted(name, *path), v[...])), state)
    return nnx.merge(graph, changed)


def _runs_frozen_alike(
    stack: Block, name: str, trains: Mapping[str, np.ndarray]
) -> Iterator[Block]:
    """Cuts a stack where the mask changes, so that no frozen layer's gradient is computed."""
    masks = {path: mask for path, mask in trains.items() if path.startswith(f"{name}.")}

    def cut(layers: range, path: str, array: jax.Array) -> jax.Array:
        part = array[layers.start : layers.stop]
        return part if path in masks and masks[path][layers.start] else jax.lax.stop_gradient(part)

    if not masks:
        yield stack
        return
    for layers in runs(list(zip(*masks.values(), strict=True))):
        yield _changed(stack, name, partial(cut, layers))
