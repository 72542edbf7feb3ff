"""The decoder. Consecutive layers of one kind are stored as one stack, and scanned."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from shoal_trainers.moe.attention import LatentAttention
from shoal_trainers.moe.config import ModelConfig
from shoal_trainers.moe.context import Context, Readings
from shoal_trainers.moe.experts import MixtureOfExperts
from shoal_trainers.moe.layers import Embedding, FeedForward, Matrix, RMSNorm


class Block(nnx.Module):
    def __init__(self, config: ModelConfig, routed: bool, rngs: nnx.Rngs) -> None:
        self.input_layernorm = RMSNorm(config.hidden_size, config, config.rms_norm_eps)
        self.self_attn = LatentAttention(config, rngs)
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config, config.rms_norm_eps)
        self.mlp = (
            MixtureOfExperts(config, rngs)
            if routed
            else FeedForward(config.intermediate_size, config, rngs)
        )

    def __call__(self, x: jax.Array, context: Context) -> tuple[jax.Array, Readings]:
        attended, readings = self.self_attn(self.input_layernorm(x), context)
        x += attended
        if isinstance(self.mlp, FeedForward):
            return x + self.mlp(self.post_attention_layernorm(x)), readings
        mixed, routing = self.mlp(self.post_attention_layernorm(x), context)
        return x + mixed, readings | routing


class Decoder(nnx.Module):
    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        def stack(layers: range) -> Block:
            routed = config.routed_layers[layers.start]
            keys = jax.random.split(rngs.params(), len(layers))
            return nnx.vmap(lambda key: Block(config, routed, nnx.Rngs(key)))(keys)

        table = (config.vocab_size, config.hidden_size)
        self.dtype = config.dtype
        self.embed_tokens = Embedding(table, config, rngs)
        self.stacks = nnx.List([stack(layers) for layers in stacked_layers(config)])
        self.norm = RMSNorm(config.hidden_size, config, config.rms_norm_eps)
        self.lm_head = None if config.tie_word_embeddings else Matrix(table, config, rngs)

    def __call__(
        self, tokens: jax.Array, context: Context, trains: Mapping[str, np.ndarray]
    ) -> tuple[jax.Array, Readings]:
        """The last hidden states, and readings stacked over the layers that give them.

        `trains` says, for the arrays that train at all, in which of their layers they do.
        """
        x, readings = self.embed_tokens(tokens).astype(self.dtype), []
        for number, stack in enumerate(self.stacks):
            for run in _runs_frozen_alike(stack, f"stacks.{number}", trains):
                x, run_readings = jax.lax.scan(lambda x, block: block(x, context), x, run)
                readings.append(run_readings)
        names = sorted({name for run in readings for name in run})
        return x, {n: jnp.concatenate([run[n] for run in readings if n in run]) for n in names}

    def logits(self, x: jax.Array) -> jax.Array:
        head = (self.lm_head or self.embed_tokens).whole(x.dtype)
        return jnp.einsum("btd,vd->btv", self.norm(x), head, preferred_element_type=jnp.float32)


def stacked_layers(config: ModelConfig) -> list[range]:
    """The layers that each stack holds."""
    return _runs(config.routed_layers)


def _runs_frozen_alike(
    stack: Block, prefix: str, trains: Mapping[str, np.ndarray]
) -> Iterator[Block]:
    """Cuts a stack where the mask changes, so that no frozen layer's gradient is computed."""
    graph, state = nnx.split(stack)
    flat = dict(nnx.to_flat_state(state))
    untrained = np.zeros(len(jax.tree.leaves(state)[0]), bool)
    masks = {path: trains.get(dotted(prefix, *path), untrained) for path in flat}

    def cut(path: Any, layers: range) -> Any:
        part = jax.tree.map(lambda array: array[layers.start : layers.stop], flat[path])
        return part if masks[path][layers.start] else jax.lax.stop_gradient(part)

    for layers in _runs(list(zip(*masks.values(), strict=True))):
        yield nnx.merge(graph, nnx.from_flat_state({path: cut(path, layers) for path in flat}))


def dotted(*parts: object) -> str:
    return ".".join(map(str, parts))


def _runs(values: Sequence[object]) -> list[range]:
    lengths = [len(list(run)) for _, run in itertools.groupby(values)]
    return [range(*ends) for ends in itertools.pairwise(itertools.accumulate(lengths, initial=0))]
