"""How a mesh cuts the state into tiles, and which hosts hold each. A tile is one device's shard."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from shoal.parallel.layout import axes_by_dimension

Box = tuple[tuple[int, int], ...]  # a start and a stop for each dimension
Position = tuple[int, ...]  # of a tile in its array's grid


class Tiled(NamedTuple):
    """One array. Random keys count as their raw data."""

    shape: Sequence[int]
    dtype: str
    axes: Sequence[Sequence[int]]  # for each dimension, the mesh's axes that cut it


@dataclass(frozen=True)
class Tiling:
    arrays: dict[str, Tiled]
    mesh_shape: Sequence[int]
    shares: Sequence[int]  # for each device in the mesh's order, the share of its host

    @classmethod
    def of(cls, abstract: Any, mesh_axes: Sequence[str], ranks: np.ndarray) -> Self:
        """`ranks` has the mesh's shape, and gives each device's host."""
        arrays = {name: _tiled(array, mesh_axes) for name, array in named_leaves(abstract).items()}
        cutting = {axis for array in arrays.values() for axes in array.axes for axis in axes}
        # Devices that differ only along the other axes hold the same tiles.
        sizes = [size if axis in cutting else 1 for axis, size in enumerate(ranks.shape)]
        kinds = np.broadcast_to(np.arange(math.prod(sizes)).reshape(sizes), ranks.shape).ravel()
        by_rank = kinds[np.argsort(ranks.ravel(), kind="stable")].reshape(ranks.max() + 1, -1)
        share_of_rank = np.unique(np.sort(by_rank), axis=0, return_inverse=True)[1].ravel()
        return cls(arrays, ranks.shape, share_of_rank[ranks.ravel()].tolist())

    def tile_shape(self, name: str) -> tuple[int, ...]:
        shape, _, axes = self.arrays[name]
        return tuple(size // self._cuts(each) for size, each in zip(shape, axes, strict=True))

    def tile_bytes(self, name: str) -> int:
        return math.prod(self.tile_shape(name)) * np.dtype(self.arrays[name].dtype).itemsize

    def covering(self, name: str, box: Box) -> Iterator[tuple[Position, Box]]:
        """Yields each tile that overlaps the box, with its own box."""
        sizes = self.tile_shape(name)
        spans = (
            range(start // size, -(-stop // size)) if size else ()
            for (start, stop), size in zip(box, sizes, strict=True)
        )
        for position in itertools.product(*spans):
            yield position, tuple((n * s, n * s + s) for n, s in zip(position, sizes, strict=True))

    def holders(self, name: str, position: Position) -> list[int]:
        """Returns the shares that have the tile."""
        where: list[Any] = [slice(None)] * len(self.mesh_shape)
        for number, axes in zip(position, self.arrays[name].axes, strict=True):
            for axis in reversed(axes):
                number, where[axis] = divmod(number, self.mesh_shape[axis])
        return np.unique(self._grid[tuple(where)]).tolist()

    @cached_property
    def _grid(self) -> np.ndarray:
        return np.reshape(self.shares, self.mesh_shape)

    def _cuts(self, axes: Sequence[int]) -> int:
        return math.prod(self.mesh_shape[axis] for axis in axes)


def named_leaves(tree: Any) -> dict[str, Any]:
    name = partial(jax.tree_util.keystr, simple=True, separator="/")
    return {name(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def is_key(array: Any) -> bool:
    return jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)


def raw(abstract: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
    """Returns an array as NumPy can hold it."""
    if not is_key(abstract):
        return abstract
    data = jax.eval_shape(jax.random.key_data, jax.ShapeDtypeStruct(abstract.shape, abstract.dtype))
    return jax.ShapeDtypeStruct(data.shape, data.dtype, sharding=abstract.sharding)


def local_boxes(abstract: jax.ShapeDtypeStruct) -> dict[jax.Device, Box]:
    indices = abstract.sharding.addressable_devices_indices_map(abstract.shape)
    return {
        device: tuple(cut.indices(n)[:2] for cut, n in zip(index, abstract.shape, strict=True))
        for device, index in indices.items()
    }


def _tiled(abstract: jax.ShapeDtypeStruct, mesh_axes: Sequence[str]) -> Tiled:
    array = raw(abstract)
    names = axes_by_dimension(array.sharding.spec, array.ndim)
    return Tiled(array.shape, array.dtype.name, [[*map(mesh_axes.index, n)] for n in names])
