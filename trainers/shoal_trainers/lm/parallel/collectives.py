"""Collectives over a group of devices, for use inside `shard_map`.

The gradient of a collective is its transpose, so a layout that computes the right values also
computes the right gradients.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from shoal.parallel.layout import Axes

_Tree = TypeVar("_Tree")
Gather = Callable[[jax.Array], jax.Array]


@dataclass(frozen=True)
class Group:
    """The devices along some mesh axes, like a process group. With no axes it sends nothing."""

    axes: Axes = ()

    def __mul__(self, inner: "Group") -> "Group":
        return Group(self.axes + inner.axes)

    def without(self, other: "Group") -> "Group":
        return Group(tuple(axis for axis in self.axes if axis not in other.axes))

    @property
    def size(self) -> int:
        return math.prod(map(lax.axis_size, self.axes))

    @property
    def rank(self) -> jax.Array | int:
        return lax.axis_index(self.axes) if self.axes else 0

    def psum(self, tree: _Tree) -> _Tree:
        return self._map(lax.psum, tree)

    def pmean(self, tree: _Tree) -> _Tree:
        return self._map(lax.pmean, tree)

    def pmax(self, tree: _Tree) -> _Tree:
        return self._map(lax.pmax, tree)

    def all_gather(self, tree: _Tree, axis: int) -> _Tree:
        return self._map(partial(lax.all_gather, axis=axis, tiled=True), tree)

    def reduce_scatter(self, tree: _Tree, axis: int) -> _Tree:
        return self._map(partial(lax.psum_scatter, scatter_dimension=axis, tiled=True), tree)

    def all_to_all(self, tree: _Tree, split_axis: int, concat_axis: int) -> _Tree:
        axes = {"split_axis": split_axis, "concat_axis": concat_axis}
        return self._map(partial(lax.all_to_all, **axes, tiled=True), tree)

    def ppermute_to_next(self, tree: _Tree) -> _Tree:
        """Sends to the next rank. The first rank receives zeros."""
        pairs = [(sender, sender + 1) for sender in range(self.size - 1)]
        return self._map(partial(lax.ppermute, perm=pairs), tree)

    def local_shard(self, tree: _Tree, axis: int) -> _Tree:
        """Slices this device's shard out of arrays that are replicated over the group."""

        def shard(array: jax.Array, _: Axes) -> jax.Array:
            length = array.shape[axis] // self.size
            return lax.dynamic_slice_in_dim(array, self.rank * length, length, axis)

        return self._map(shard, tree)

    def _map(self, collective: Callable[..., Any], tree: _Tree) -> _Tree:
        return jax.tree.map(lambda x: collective(x, self.axes), tree) if self.axes else tree


def with_float32_gradient(gather: Gather, shard: jax.Array, dtype: Any) -> jax.Array:
    """All-gathers a shard in `dtype`, but reduce-scatters its gradient in float32."""
    shape, stored = shard.shape, shard.dtype

    def forward(shard: jax.Array) -> jax.Array:
        return gather(shard.astype(dtype))

    def backward(_: None, gradient: jax.Array) -> tuple[jax.Array]:
        reduce_scatter = jax.linear_transpose(gather, jnp.zeros(shape, jnp.float32))
        return (reduce_scatter(gradient.astype(jnp.float32))[0].astype(stored),)

    gathered = jax.custom_vjp(forward)
    gathered.defvjp(lambda shard: (forward(shard), None), backward)
    return gathered(shard)
