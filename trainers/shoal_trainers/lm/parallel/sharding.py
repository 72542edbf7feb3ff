"""Where each weight lives, at rest and while it is used. docs/parallelism.md explains the axes."""

import math
import re
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from shoal.job.data import Data
from shoal.parallel.layout import Axes, Layout
from shoal.parallel.validate import Division
from shoal.trainer import Model
from shoal_trainers.lm.config import ModelConfig
from shoal_trainers.lm.parallel.collectives import Group
from shoal_trainers.lm.remat import kept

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

    def __init__(
        self, config: ModelConfig, layout: Layout, abstract: Model, reshard: bool | int
    ) -> None:
        self._config, self._layout, self._abstract = config, layout, abstract
        # Between the two passes, in groups of so many devices. None: as at rest.
        self._stays_sharded_over = None if reshard is True else int(reshard) or 1
        self._held = {
            path: layout.fit(tuple(partition(path, array.ndim, config)), array.shape)
            for path, array in abstract.items()
        }
        # Axes of one device are named too, or `shard_map` would copy gradients to sum over them.
        single = tuple(axis for axis, size in layout.sizes.items() if size == 1)
        self.at_rest = {
            path: jax.P(*axes[:-1], (axes[-1] or ()) + single) for path, axes in self._held.items()
        }

    def gathered(self, path: str, shard: jax.Array) -> jax.Array:
        """For a stack, `shard` is of one layer."""
        shard, steps = shard.astype(self._dtype(path)), self._gathers(path)[-shard.ndim :]
        in_loop = path.startswith("stacks.") and self._abstract[path].shape[0] > 1
        if self._layout.microbatches > 1 and self._layout.accelerator == "tpu" and not in_loop:
            # Or the compiler tries to sum the gradient unsharded over the micro-batches, and fails.
            shard = jax.lax.optimization_barrier(shard)
        for axis, (early, _) in enumerate(steps):
            shard = early.gather(shard, axis)
        if any(early.axes for early, _ in steps) and self._stays_sharded_over:
            shard = kept("weights", shard)
        for axis, (early, late) in enumerate(steps):
            if late.axes:  # its pieces go between those that are already here
                before, after = shard.shape[:axis], shard.shape[axis + 1 :]
                pieces = shard.reshape(*before, early.size, -1, *after)
                shard = late.gather(pieces, axis + 1).reshape(*before, -1, *after)
        return shard

    def gathered_bytes(self, prefix: str) -> int:
        """Of one layer of the weights with that prefix, as a device uses them."""
        return sum(self._bytes(path, 2) for path in self._held if path.startswith(prefix))

    def kept_bytes(self, prefix: str) -> int:
        """Of the same, between the forward and the backward pass."""
        paths = [
            path for path in self._held if path.startswith(prefix) and self._stays_sharded_over
        ]
        return sum(
            self._bytes(p, 1) for p in paths if any(early.axes for early, _ in self._gathers(p))
        )

    def _bytes(self, path: str, steps: int) -> int:
        def size(axes: Axes | None) -> int:
            return math.prod(self._layout.sizes[axis] for axis in axes or ())

        dimensions = zip(
            self._abstract[path].shape, self._held[path], self._gathers(path), strict=True
        )
        shape = [
            length // size(held) * math.prod(size(group.axes) for group in groups[:steps])
            for length, held, groups in dimensions
        ]
        return math.prod(shape[1:]) * jnp.dtype(self._dtype(path)).itemsize

    def _dtype(self, path: str) -> Any:
        return self._abstract[path].dtype if _USED_AS_STORED.search(path) else self._config.dtype

    def _gathers(self, path: str) -> list[tuple[Group, Group]]:
        """For each dimension: what is gathered before a weight is kept, and what after."""
        shape, sizes = self._abstract[path].shape, self._layout.sizes
        axes = _in_use(path, len(shape), self._config)
        staged = ("pipeline",) if ("pipeline",) in axes else ()
        steps, room = [], self._stays_sharded_over or 1
        for held, in_use in zip(self._held[path], self._layout.fit(axes, shape), strict=True):
            gathered = Group(held or ()).without(Group((in_use or ()) + staged)).axes
            cut = len(gathered)
            while cut and room % sizes[gathered[cut - 1]] == 0:  # the last axes are the fastest
                room, cut = room // sizes[gathered[cut - 1]], cut - 1
            steps.append((Group(gathered[:cut]), Group(gathered[cut:])))
        return steps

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
