"""Runs the decoder over a growing text, one layer at a time, from a KV cache.

Each kind of layer is one small program, and each layer has its own arrays. A scan over stacked
layers would copy all the weights for every token, and unrolled layers are slow to compile.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import NamedSharding

from shoal.errors import JobError
from shoal.inference.protocol import Jit
from shoal.parallel.layout import Layout
from shoal.trainer import Model
from shoal_trainers.lm.architecture import ModelConfig, Stack
from shoal_trainers.lm.inference.attention import CachedAttention, KvCache, cache_shapes
from shoal_trainers.lm.inference.experts import ChosenExperts
from shoal_trainers.lm.kernels.mask import KeyRange
from shoal_trainers.lm.kernels.select import Kernels
from shoal_trainers.lm.model.abstract import AbstractDecoder
from shoal_trainers.lm.model.context import Context
from shoal_trainers.lm.model.moe import MixtureOfExperts
from shoal_trainers.lm.model.rope import Rotary
from shoal_trainers.lm.parallel.groups import MeshGroups

# Each chunk size and each capacity is a compilation, so there are few.
_CHUNK_SIZES = (1, 16, 32, 64, 128, 192, 256, 384, 512)
_MIN_CAPACITY = 256  # of the cache, which doubles when it is full

Weights = list[jax.Array]  # a module's leaves, which cost less to pass to a program than the module


class _Layer(NamedTuple):
    stack: Stack
    program: Callable[..., Any]
    weights: Weights


class CachedDecoder:
    def __init__(
        self, config: ModelConfig, abstract: AbstractDecoder, model: Model, layout: Layout, jit: Jit
    ) -> None:
        """Takes the model's arrays over: the stacked ones are deleted."""
        self.config = config
        self._sharding = NamedSharding(next(iter(model.values())).sharding.mesh, jax.P())
        self._groups, self._kernels = MeshGroups.of(layout), Kernels(layout.accelerator)
        for path, role in abstract.roles.items():
            if not (role.keeps_param_dtype or model[path].dtype == config.dtype):
                model[path] = model[path].astype(config.dtype)
        decoder = abstract.bind(model)
        self._layers = [*self._unstacked(decoder.stacks, jit)]
        del decoder.stacks
        self._ends, structure = jax.tree.flatten(decoder)
        self._embed = jit("embed", self._exact(partial(self._embedded, structure)))
        self._head = jit("head", self._exact(partial(_logits, structure)))

    def begin(self, length: int) -> "Decoding":
        longest = self.config.max_position_embeddings
        if self.config.rope_parameters.rope_type == "dynamic" and length > longest:
            raise JobError(
                f"the prompt and max_tokens come to {length} tokens, but rope_type dynamic is "
                f"implemented up to model.max_position_embeddings = {longest}; ask for fewer"
            )
        return Decoding(self)

    def grown(self, caches: Sequence[KvCache], capacity: int) -> list[KvCache]:
        """Returns the layers' caches with room for `capacity` tokens. There may be none yet."""

        def grow(old: jax.Array | None, shape: tuple[int, ...]) -> jax.Array:
            array = np.zeros(shape, self.config.dtype)
            if old is not None:
                array[:, : old.shape[1]] = old
            return jax.device_put(array, self._sharding, may_alias=False)

        return [
            {
                name: grow(cache.get(name), shape)
                for name, shape in cache_shapes(self.config, layer.stack, capacity).items()
            }
            for layer, cache in zip(self._layers, caches or itertools.repeat({}), strict=False)
        ]

    def forward(self, tokens: np.ndarray, start: int, count: int, caches: list[KvCache]) -> Any:
        """Returns the logits after the first `count` tokens, and updates `caches` in place."""
        x, context = self._embed(self._ends, tokens, np.int32(start), np.int32(count))
        topk = None
        for n, (stack, program, weights) in enumerate(self._layers):
            shared = topk if stack.indexer == "shared" else None
            x, caches[n], topk = program(caches[n], weights, x, context, shared)
        return self._head(self._ends, x, np.int32(count - 1))

    def _unstacked(self, stacked_blocks: Sequence[nnx.Module], jit: Jit) -> Iterator[_Layer]:
        programs: dict[Stack, Callable[..., Any]] = {}
        for stack, blocks in zip(self.config.main_stacks, stacked_blocks, strict=False):
            leaves, structure = jax.tree.flatten(blocks)
            if (kind := stack._replace(layers=range(0))) not in programs:
                function = self._exact(partial(_run_layer, structure, stack))
                programs[kind] = jit("layer", function, donated=(0,))
            for weights in zip(*(_unstack(self._sharding, leaf) for leaf in leaves), strict=True):
                yield _Layer(stack, programs[kind], list(weights))

    def _embedded(
        self, structure: Any, weights: Weights, tokens: jax.Array, start: Any, count: Any
    ) -> tuple[jax.Array, Context]:
        config, offsets = self.config, jnp.arange(len(tokens))[None]
        positions = start + offsets
        context = Context(
            token_mask=offsets < count,
            key_range=KeyRange(jnp.zeros_like(positions), positions),
            rotary=Rotary.at(positions, config),
            indexer_rotary=Rotary.of_indexer(positions, config),
            groups=self._groups,
            kernels=self._kernels,
            sparse=True,
            outputs=frozenset(),
        )
        return structure.unflatten(weights).embed_tokens(tokens[None]), context

    def _exact(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def with_precision(*arguments: Any) -> Any:
            with self._kernels.matmul_precision(self.config.dtype):
                return function(*arguments)

        return with_precision


class Decoding:
    """One text's KV cache."""

    def __init__(self, decoder: CachedDecoder) -> None:
        self._decoder, self._length, self._capacity = decoder, 0, 0
        self._caches: list[KvCache] = []

    def feed(self, tokens: Sequence[int]) -> np.ndarray:
        chunks = math.ceil(len(tokens) / _CHUNK_SIZES[-1])  # each one reads all the weights
        size = min(size for size in _CHUNK_SIZES if size * chunks >= len(tokens))
        # The last chunk's padding is cached too. No query sees it before it is overwritten.
        padded = np.pad(np.array(tokens, np.int32), (0, -len(tokens) % size))
        if (needed := self._length + len(padded)) > self._capacity:
            self._capacity = max(_MIN_CAPACITY, 1 << (needed - 1).bit_length())
            self._caches = self._decoder.grown(self._caches, self._capacity)
        for offset in range(0, len(tokens), size):
            chunk, count = padded[offset : offset + size], min(size, len(tokens) - offset)
            logits = self._decoder.forward(chunk, self._length, count, self._caches)
            self._length += count
        return np.asarray(logits)


def _run_layer(
    structure: Any,
    stack: Stack,
    cache: KvCache,
    weights: Weights,
    x: jax.Array,
    context: Context,
    shared_topk: jax.Array | None,
) -> tuple[jax.Array, KvCache, jax.Array | None]:
    block = structure.unflatten(weights)
    attention = CachedAttention(block.self_attn, stack.sliding_window, cache, shared_topk)
    block.self_attn = attention
    if isinstance(block.mlp, MixtureOfExperts):
        block.mlp.experts = ChosenExperts(block.mlp.experts)  # type: ignore[assignment]
    x, _ = block(x, context)
    return x, attention.cache, attention.topk


def _logits(structure: Any, weights: Weights, x: jax.Array, index: jax.Array) -> jax.Array:
    decoder = structure.unflatten(weights)
    head = (decoder.lm_head or decoder.embed_tokens).weight[...]
    return (head @ decoder.head_inputs(decoder.norm(x[0, index]))).astype(jnp.float32)


def _unstack(sharding: NamedSharding, stacked: jax.Array) -> list[jax.Array]:
    """Goes through the host, so no device holds the weights twice. On CPU that copies nothing."""
    on_host = np.asarray(stacked)
    stacked.delete()
    return [jax.device_put(layer, sharding) for layer in on_host]
