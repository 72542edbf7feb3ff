"""Where each weight lives, at rest and while it is used. docs/parallelism.md explains the axes."""

import re
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp

from shoal.job.schema import Data
from shoal.layout import Axes, Layout
from shoal.mesh_check import Division
from shoal.trainer import Model
from shoal_trainers.moe.config import ModelConfig
from shoal_trainers.moe.groups import Group


class Split(NamedTuple):
    """The axes over one dimension of a weight. Those that an earlier one took are skipped."""

    in_use: Axes = ()
    gathered: Axes = ()  # FSDP: these split it further at rest


_FSDP = ("fsdp", "expert", "context", "pipeline")  # pipeline last: see `Placement.staged`
_LAYERS, _EXPERTS, _TENSOR = Split(("pipeline",)), Split(("experts",)), Split(("tensor",))
_TRANSPOSE = Split(("tensor_transpose",), _FSDP)
_BESIDE_HEADS = Split((), ("tensor_transpose", *_FSDP))
_AT_REST = Split((), ("tensor", "tensor_transpose", *_FSDP))

# The first rule found in a weight's path applies to its last dimensions. Matrices are [out, in].
_RULES = {
    r"\.experts\.(gate|up)_proj": (_EXPERTS, _TENSOR, _TRANSPOSE),
    r"\.experts\.down_proj": (_EXPERTS, _TRANSPOSE, _TENSOR),
    r"(gate|up)_proj": (_TENSOR, _TRANSPOSE),
    r"down_proj": (_TRANSPOSE, _TENSOR),
    r"q_proj\.bias": (_TENSOR,),
    r"norm\.|bias": (),
    r"(q|q_b|kv_b)_proj": (_TENSOR, _BESIDE_HEADS),
    r"o_proj": (_BESIDE_HEADS, _TENSOR),
    r"": (_AT_REST,),
}
# Not rounded to the compute type. The embedding's gradient adds up a row for each occurrence.
_USED_AS_STORED = re.compile(r"norm\.|bias|\.gate\.|weights_proj|embed_tokens")


def partition(path: str, dimensions: int, config: ModelConfig) -> jax.sharding.PartitionSpec:
    return jax.P(*(s.in_use + s.gathered or None for s in _splits(path, dimensions, config)))


def divisions(config: ModelConfig, data: Data) -> Iterator[Division]:
    def of_model(axis: str, key: str) -> Division:
        return Division(axis, f"model.{key}", getattr(config, key))

    yield Division("context", "data.seq_len", data.seq_len)
    yield of_model("tensor_transpose", "hidden_size")
    yield of_model("tensor", "num_attention_heads")
    if not all(config.routed_layers):
        yield of_model("tensor", "intermediate_size")
    if any(config.routed_layers):
        yield of_model("tensor", "moe_intermediate_size")
        yield of_model("experts", config.experts_key)


class Placement:
    """Takes a device's shard of a weight to the form in which the device uses it."""

    def __init__(self, config: ModelConfig, layout: Layout, abstract: Model) -> None:
        self._config, self._layout, self._abstract = config, layout, abstract
        self._held = {
            path: layout.fit(tuple(partition(path, array.ndim, config)), array.shape)
            for path, array in abstract.items()
        }
        self.at_rest = {path: jax.P(*axes) for path, axes in self._held.items()}

    def gathered(self, path: str, shard: jax.Array) -> jax.Array:
        """For a stack, `shard` is of one layer."""
        if not _USED_AS_STORED.search(path):
            shard = shard.astype(self._config.dtype)
        shape = self._abstract[path].shape
        splits = _splits(path, len(shape), self._config)
        in_use = self._layout.fit([split.in_use for split in splits], shape)
        staged = Group(self._layout.factors["pipeline"] if _LAYERS in splits else ())
        for axis in range(-shard.ndim, 0):
            held = Group(self._held[path][axis] or ()).without(staged)
            wanted = Group(in_use[axis] or ())
            if held.axes[: len(wanted.axes)] == wanted.axes:
                shard = held.without(wanted).gather(shard, shard.ndim + axis)
            else:  # the dimension is too short for all its axes, and kept others
                shard = wanted.own(held.gather(shard, shard.ndim + axis), shard.ndim + axis)
        return shard

    def staged(self, path: str, shard: jax.Array, stages: Group) -> jax.Array:
        """This stage's layers of a stack. Zeros fill it up, and a layer of zeros is the identity.

        Layers that the stages do not divide cannot be sharded over them, so at rest the stages
        share another dimension.
        """
        shared = [set(stages.axes) <= set(axes or ()) for axes in self._held[path]]
        if shared[0]:
            return shard
        shard = jnp.pad(shard, [(0, -len(shard) % stages.size)] + [(0, 0)] * (shard.ndim - 1))
        return (
            stages.exchange(shard, 0, shared.index(True)) if any(shared) else stages.own(shard, 0)
        )


def _splits(path: str, dimensions: int, config: ModelConfig) -> list[Split]:
    rule = next(splits for pattern, splits in _RULES.items() if re.search(pattern, path))
    splits = [Split()] * (dimensions - len(rule)) + list(rule)
    if path.startswith("stacks.") and config.stacks[int(path.split(".")[1])].routed:
        splits[0] = _LAYERS
    return splits
