"""The devices that work together, as one of them sees it inside `shard_map`.

The gradient of a collective is its transpose, so a layout that computes the right values also
computes the right gradients.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import jax
from jax import lax

from shoal.parallel.layout import Axes, Layout

_Tree = TypeVar("_Tree")


@dataclass(frozen=True)
class Group:
    """The devices along some of the mesh's axes. With no axes, nothing is communicated."""

    axes: Axes = ()

    def __mul__(self, inner: "Group") -> "Group":
        return Group(self.axes + inner.axes)

    def without(self, other: "Group") -> "Group":
        return Group(tuple(axis for axis in self.axes if axis not in other.axes))

    @property
    def size(self) -> int:
        return math.prod(map(lax.axis_size, self.axes))

    @property
    def index(self) -> jax.Array | int:
        return lax.axis_index(self.axes) if self.axes else 0

    def sum(self, tree: _Tree) -> _Tree:
        return self._each(lax.psum, tree)

    def mean(self, tree: _Tree) -> _Tree:
        return self._each(lax.pmean, tree)

    def max(self, tree: _Tree) -> _Tree:
        return self._each(lax.pmax, tree)

    def gather(self, tree: _Tree, axis: int) -> _Tree:
        return self._each(partial(lax.all_gather, axis=axis, tiled=True), tree)

    def sum_scatter(self, tree: _Tree, axis: int) -> _Tree:
        return self._each(partial(lax.psum_scatter, scatter_dimension=axis, tiled=True), tree)

    def exchange(self, tree: _Tree, split: int, join: int) -> _Tree:
        all_to_all = partial(lax.all_to_all, split_axis=split, concat_axis=join, tiled=True)
        return self._each(all_to_all, tree)

    def pass_on(self, tree: _Tree) -> _Tree:
        """To the next device. The first gets zeros."""
        pairs = [(sender, sender + 1) for sender in range(self.size - 1)]
        return self._each(partial(lax.ppermute, perm=pairs), tree)

    def own(self, tree: _Tree, axis: int) -> _Tree:
        """This device's share of arrays that all have."""

        def share(array: jax.Array, _: Axes) -> jax.Array:
            length = array.shape[axis] // self.size
            return lax.dynamic_slice_in_dim(array, self.index * length, length, axis)

        return self._each(share, tree)

    def _each(self, collective: Callable[..., Any], tree: _Tree) -> _Tree:
        return jax.tree.map(lambda x: collective(x, self.axes), tree) if self.axes else tree


@dataclass(frozen=True)
class Devices:
    """Between layers every device has tokens of its own: some rows, and a part of each."""

    context: Group
    transpose: Group
    tensor: Group
    pipeline: Group
    experts: Group
    slice: Group

    @classmethod
    def of(cls, layout: Layout) -> "Devices":
        def group(axes: Axes) -> Group:
            return Group(tuple(axis for axis in axes if layout.sizes[axis] > 1))

        return cls(
            context=group(layout.factors["context"]),
            transpose=group(layout.factors["tensor_transpose"]),
            tensor=group(layout.factors["tensor"]),
            pipeline=group(layout.factors["pipeline"]),
            experts=group(layout.factors["experts"]),
            slice=group(layout.slice_axes),
        )

    @property
    def sequence(self) -> Group:
        """The devices that share a row."""
        return self.queries * self.tensor

    @property
    def queries(self) -> Group:
        """Those that share a row in attention, where `tensor` splits the heads instead."""
        return self.context * self.transpose
