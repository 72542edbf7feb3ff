"""How each weight is sharded, at rest and in use. docs/parallelism.md explains the axes."""

import math
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from shoal.job.data import Data
from shoal.parallel.layout import Axes, Layout
from shoal.parallel.validate import Division
from shoal.trainer import Model
from shoal_trainers.lm.architecture import ModelConfig, stack_of
from shoal_trainers.lm.parallel.collectives import Gather, Group, with_float32_gradient
from shoal_trainers.lm.parallel.replicas import tiled_spec
from shoal_trainers.lm.remat import checkpoint_name
from shoal_trainers.lm.roles import Role, Roles, adapted_weight, adapter_paths

_WHOLE, _EXPERTS, _TENSOR, _TRANSPOSE = (), ("experts",), ("tensor",), ("tensor_transpose",)

# The axes that shard a weight's last dimensions while it is in use. Matrices are [out, in].
# In addition, `pipeline` shards the layers of a pipelined stack.
_IN_USE: dict[Role, tuple[Axes, ...]] = {
    Role.EMBEDDING: (_WHOLE, _WHOLE),
    Role.LM_HEAD: (_WHOLE, _WHOLE),
    Role.NORM: (_WHOLE,),
    Role.BIAS: (_WHOLE,),
    Role.ATTENTION_SHARED: (_WHOLE, _WHOLE),
    Role.ATTENTION_HEADS: (_TENSOR, _WHOLE),
    Role.ATTENTION_HEADS_BIAS: (_TENSOR,),
    Role.ATTENTION_HEADS_NORM: (_TENSOR,),
    Role.ATTENTION_OUT: (_WHOLE, _TENSOR),
    Role.FFN_IN: (_TENSOR, _TRANSPOSE),
    Role.FFN_IN_BIAS: (_TENSOR,),
    Role.FFN_OUT: (_TRANSPOSE, _TENSOR),
    Role.EXPERT_IN: (_EXPERTS, _TENSOR, _TRANSPOSE),
    Role.EXPERT_OUT: (_EXPERTS, _TRANSPOSE, _TENSOR),
    Role.ROUTER: (_WHOLE, _WHOLE),
    Role.ROUTER_BIAS: (_WHOLE,),
    Role.MTP_PROJECTION: (_WHOLE, _WHOLE),
    Role.INDEXER_QK: (_WHOLE, _WHOLE),
    Role.INDEXER_HEAD_WEIGHTS: (_WHOLE, _WHOLE),
    Role.INDEXER_NORM: (_WHOLE,),
}
# At rest a matrix is also sharded, FSDP style, over those of these axes that its rule leaves free.
# `WeightSharding.local_layers` needs `pipeline` to come last.
_FSDP = ("fsdp", "expert", "context", "tensor_transpose", "tensor", "pipeline")


def partition(path: str, role: Role, ndim: int, config: ModelConfig) -> jax.sharding.PartitionSpec:
    """Returns the job's axes that shard a weight at rest."""
    axes, rule = _axes_in_use(path, role, ndim, config), _rule(path, role)
    if len(rule) > 1:
        free = tuple(axis for axis in _FSDP if (axis,) not in rule)
        axes[-len(rule) :] = [used + free for used in rule]
    return jax.P(*(used or None for used in axes))


def divisions(config: ModelConfig, data: Data) -> Iterator[Division]:
    """Yields the sizes that the mesh's axes must divide."""

    def of_model(axis: str, key: str) -> Division:
        return Division(axis, f"model.{key}", getattr(config, key))

    yield Division("context", "data.seq_len", data.seq_len)
    yield of_model("tensor_transpose", "hidden_size")
    yield of_model("tensor", "num_attention_heads")
    if not all(config.routed_layers):
        yield of_model("tensor", "intermediate_size")
    if any(config.routed_layers):
        yield of_model("tensor", config.expert_size_key)
        yield of_model("experts", config.experts_key)


class WeightUse(NamedTuple):
    """A weight as a device uses it. For a stack, this is one layer."""

    elements: int
    itemsize: int
    gathered_over: Axes
    regathered_over: Axes  # in the backward pass
    replicated_over: Axes


class WeightSharding:
    """All-gathers a device's shard of each weight into the form that its layer uses."""

    def __init__(
        self,
        config: ModelConfig,
        layout: Layout,
        abstract: Model,
        roles: Roles,
        reshard_after_forward: bool | int,
        reduces_in_float32: bool = True,
    ) -> None:
        self._reduces_in_float32 = reduces_in_float32
        self._config, self._layout, self._abstract, self._roles = config, layout, abstract, roles
        # Weights saved for the backward pass are sharded over this many devices. None saves none.
        self._saved_over = (
            None if reshard_after_forward is True else int(reshard_after_forward) or 1
        )
        self._axes = {
            path: layout.fit(tuple(partition(path, roles[path], array.ndim, config)), array.shape)
            for path, array in abstract.items()
        }
        # Axes of one device are named too, or `shard_map` would copy gradients to sum over them.
        single = tuple(axis for axis, size in layout.sizes.items() if size == 1)
        self.at_rest = {
            path: jax.P(*axes[:-1], (axes[-1] or ()) + single) for path, axes in self._axes.items()
        }

    def widened(self, model: Model, trained: Collection[str]) -> Model:
        """Casts the trained weights of which several devices hold the same shard to float32.

        `shard_map` sums their gradients over those devices, in the type in which they enter it.
        XLA cancels this cast against the one that follows inside.
        """

        paths = filter(self.replica_axes, trained if self._reduces_in_float32 else ())
        return model | {path: model[path].astype(jnp.float32) for path in paths}

    def specs_of(self, model: Model) -> dict[str, jax.sharding.PartitionSpec]:
        """Returns `at_rest`, but for the weights that come tiled over their replicas."""
        tiled = [path for path in model if model[path].shape != self._abstract[path].shape]
        return self.at_rest | {p: tiled_spec(self.at_rest[p], self.replica_axes(p)) for p in tiled}

    def all_gather(self, path: str, shard: jax.Array) -> jax.Array:
        """Casts and gathers a weight. For a stack, `shard` is that of a single layer."""
        groups = self._gather_groups(path)[-shard.ndim :]
        in_scan = stack_of(path) is not None and self._abstract[path].shape[0] > 1

        def gather_to_save(shard: jax.Array) -> jax.Array:
            if self._layout.microbatches > 1 and self._layout.accelerator == "tpu" and not in_scan:
                # Or XLA tries to accumulate the unsharded gradient over micro-batches, and fails.
                shard = jax.lax.optimization_barrier(shard)
            for axis, (before_save, _) in enumerate(groups):
                shard = before_save.all_gather(shard, axis)
            return shard

        def gather_the_rest(shard: jax.Array) -> jax.Array:
            for axis, (before_save, after_save) in enumerate(groups):
                if after_save.axes:  # its pieces interleave with those that are already here
                    outer, inner = shard.shape[:axis], shard.shape[axis + 1 :]
                    pieces = shard.reshape(*outer, before_save.size, -1, *inner)
                    shard = after_save.all_gather(pieces, axis + 1).reshape(*outer, -1, *inner)
            return shard

        def cast_and(gather: Gather, shard: jax.Array, sends: bool) -> jax.Array:
            dtype = jnp.dtype(self._dtype(path))
            if sends and self._reduces_in_float32 and dtype != jnp.float32:
                return with_float32_gradient(gather, shard, dtype)
            return gather(shard.astype(dtype))

        shard = cast_and(gather_to_save, shard, any(first.axes for first, _ in groups))
        if self._is_saved(path):
            shard = checkpoint_name(shard, "weights")
        return cast_and(gather_the_rest, shard, any(second.axes for _, second in groups))

    def local_layers(self, path: str, shard: jax.Array, pipeline: Group) -> jax.Array:
        """Returns this pipeline stage's layers of a stack, padded with zeros (identity layers).

        If the stages do not divide the layers, they shard another dimension at rest.
        """
        on_pipeline = [set(pipeline.axes) <= set(axes or ()) for axes in self._axes[path]]
        if on_pipeline[0]:
            return shard
        shard = jnp.pad(shard, [(0, -len(shard) % pipeline.size)] + [(0, 0)] * (shard.ndim - 1))
        if any(on_pipeline):
            return pipeline.all_to_all(shard, split_axis=0, concat_axis=on_pipeline.index(True))
        return pipeline.local_shard(shard, 0)

    def gathered_bytes(self, stack: int, roles: Collection[Role] = tuple(Role)) -> int:
        """Counts the bytes of one layer's weights with these roles, as a device uses them."""
        paths = (path for path in self._axes if stack_of(path) == stack)
        return sum(self._layer_bytes(p, gathers=2) for p in paths if self._roles[p] in roles)

    def saved_bytes(self, stack: int) -> int:
        """Counts the bytes of one layer's gathered weights that wait for the backward pass."""
        paths = (path for path in self._axes if stack_of(path) == stack)
        return sum(self._layer_bytes(path, gathers=1) for path in paths if self._is_saved(path))

    def use_of(self, path: str) -> WeightUse:
        groups = self._gather_groups(path)
        first, second = (sum((pair[n].axes for pair in groups), ()) for n in (0, 1))
        return WeightUse(
            self._elements(path, gathers=2),
            jnp.dtype(self._dtype(path)).itemsize,
            first + second,
            second if self._is_saved(path) else first + second,
            self.replica_axes(path),
        )

    def replica_axes(self, path: str) -> Axes:
        """Returns the axes along which devices hold the same shard."""
        sharding = {axis for axes in self._axes[path] for axis in axes or ()}
        return tuple(a for a, size in self._layout.sizes.items() if size > 1 and a not in sharding)

    def _is_saved(self, path: str) -> bool:
        return bool(self._saved_over) and any(first.axes for first, _ in self._gather_groups(path))

    def _layer_bytes(self, path: str, gathers: int) -> int:
        return self._elements(path, gathers) * jnp.dtype(self._dtype(path)).itemsize

    def _elements(self, path: str, gathers: int) -> int:
        size = self._layout.devices_along
        dimensions = zip(
            self._abstract[path].shape, self._axes[path], self._gather_groups(path), strict=True
        )
        shape = [
            length // size(axes or ()) * math.prod(size(group.axes) for group in groups[:gathers])
            for length, axes, groups in dimensions
        ]
        return math.prod(shape if stack_of(path) is None else shape[1:])

    def _dtype(self, path: str) -> Any:
        keeps = self._roles[path].keeps_param_dtype
        return self._abstract[path].dtype if keeps else self._config.dtype

    def _gather_groups(self, path: str) -> list[tuple[Group, Group]]:
        """Returns, for each dimension, the groups to gather over before and after saving."""
        shape, sizes = self._abstract[path].shape, self._layout.sizes
        axes = _axes_in_use(path, self._roles[path], len(shape), self._config)
        pipeline = ("pipeline",) if ("pipeline",) in axes else ()
        groups, shards = [], self._saved_over or 1
        for at_rest, in_use in zip(self._axes[path], self._layout.fit(axes, shape), strict=True):
            gathered = Group(at_rest or ()).without(Group((in_use or ()) + pipeline)).axes
            cut = len(gathered)
            while cut and shards % sizes[gathered[cut - 1]] == 0:  # the last axes are the fastest
                shards, cut = shards // sizes[gathered[cut - 1]], cut - 1
            groups.append((Group(gathered[:cut]), Group(gathered[cut:])))
        return groups


def _rule(path: str, role: Role) -> tuple[Axes, ...]:
    """LoRA's A is sharded like its weight's inputs, and B like the outputs. The rank is whole."""
    if not (weight := adapted_weight(path)):
        return _IN_USE[role]
    *experts, outputs, inputs = _IN_USE[role]
    is_a = path == adapter_paths(weight)[0]
    return (*experts, _WHOLE, inputs) if is_a else (*experts, outputs, _WHOLE)


def _axes_in_use(path: str, role: Role, ndim: int, config: ModelConfig) -> list[Axes]:
    rule = _rule(path, role)
    axes: list[Axes] = [*[_WHOLE] * (ndim - len(rule)), *rule]
    if (stack := stack_of(path)) is not None and config.stacks[stack].pipelined:
        axes[0] = ("pipeline",)
    return axes
