"""Where each weight lives, at rest and while it is used. docs/parallelism.md explains the axes."""

import re
from collections.abc import Iterator

import jax
import jax.numpy as jnp

from shoal.job.schema import Data
from shoal.layout import Axes, Layout
from shoal.mesh_check import Division
from shoal.trainer import Model
from shoal_trainers.moe.config import ModelConfig
from shoal_trainers.moe.groups import Group

_WHOLE, _EXPERTS, _TENSOR, _TRANSPOSE = (), ("experts",), ("tensor",), ("tensor_transpose",)

# The axes that split a weight while it is used. The first rule found in its path applies to its
# last dimensions, and matrices are [out, in]. `pipeline` splits the layers that have experts.
_RULES: dict[str, tuple[Axes, ...]] = {
    r"\.experts\.(gate|up)_proj": (_EXPERTS, _TENSOR, _TRANSPOSE),
    r"\.experts\.down_proj": (_EXPERTS, _TRANSPOSE, _TENSOR),
    r"(gate|up)_proj": (_TENSOR, _TRANSPOSE),
    r"down_proj": (_TRANSPOSE, _TENSOR),
    r"q_proj\.bias": (_TENSOR,),
    r"norm\.|bias": (_WHOLE,),
    r"(q|q_b|kv_b)_proj": (_TENSOR, _WHOLE),
    r"o_proj": (_WHOLE, _TENSOR),
    r"": (_WHOLE, _WHOLE),
}
# At rest, those of these that a matrix does not use split it further. `staged` needs pipeline last.
_FSDP = ("fsdp", "expert", "context", "tensor_transpose", "tensor", "pipeline")
# Not rounded to the compute type. The embedding's gradient adds up a row for each occurrence.
_USED_AS_STORED = re.compile(r"norm\.|bias|\.gate\.|weights_proj|embed_tokens")


def partition(path: str, dimensions: int, config: ModelConfig) -> jax.sharding.PartitionSpec:
    axes, rule = _in_use(path, dimensions, config), _rule(path)
    if len(rule) > 1:
        spare = tuple(axis for axis in _FSDP if (axis,) not in rule)
        axes[-len(rule) :] = [used + spare for used in rule]
    return jax.P(*(used or None for used in axes))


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
        # Axes of one device are named too, or `shard_map` would copy each gradient to sum over them.
        single = tuple(axis for axis, size in layout.sizes.items() if size == 1)
        self.at_rest = {
            path: jax.P(*axes[:-1], (axes[-1] or ()) + single) for path, axes in self._held.items()
        }

    def gathered(self, path: str, shard: jax.Array) -> jax.Array:
        """For a stack, `shard` is of one layer."""
        if not _USED_AS_STORED.search(path):
            shard = shard.astype(self._config.dtype)
        shape = self._abstract[path].shape
        axes = _in_use(path, len(shape), self._config)
        in_use = self._layout.fit(axes, shape)
        staged = ("pipeline",) if ("pipeline",) in axes else ()
        for axis in range(-shard.ndim, 0):
            kept = Group((in_use[axis] or ()) + staged)
            shard = (
                Group(self._held[path][axis] or ()).without(kept).gather(shard, shard.ndim + axis)
            )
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


def _rule(path: str) -> tuple[Axes, ...]:
    return next(axes for pattern, axes in _RULES.items() if re.search(pattern, path))


def _in_use(path: str, dimensions: int, config: ModelConfig) -> list[Axes]:
    axes: list[Axes] = [*[_WHOLE] * (dimensions - len(_rule(path))), *_rule(path)]
    if path.startswith("stacks.") and config.stacks[int(path.split(".")[1])].routed:
        axes[0] = ("pipeline",)
    return axes
