"""Shares the reading of a large array among the hosts that hold replicas of it.

Each reads a part, and the devices then gather the parts. Orbax's `SingleReplicaArrayHandler` would
leave all the reading to one replica, and compile a broadcast for the smallest arrays too.
"""

import math
from functools import cache
from typing import Any

import jax
import numpy as np

from shoal.checkpoint.chunks import chunk_shape
from shoal.checkpoint.orbax_layout import open_arrays
from shoal.storage.paths import AnyPath

_WORTH_SHARING_BYTES = 32 << 20  # of a shard; less is read sooner than its gather is compiled


def split(item: AnyPath, abstract: Any) -> Any:
    """Returns the abstract tree, with the shardings in which to read the item."""
    stored = cache(lambda: open_arrays(item))

    def to_read(path: Any, array: Any) -> Any:
        name = jax.tree_util.keystr(path, simple=True, separator=".")
        if not (axes := _replica_axes(array)) or name not in stored():
            return array
        sharding = _split_further(array, axes, chunk_shape(stored()[name]))
        return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding)

    return jax.tree.map_with_path(to_read, abstract)


def gather(arrays: list[Any], abstract: list[Any]) -> None:
    """Gives the arrays their own shardings, one at a time and in place, so each part is freed."""
    for n, wanted in enumerate(abstract):
        if _replica_axes(wanted) and arrays[n].sharding != wanted.sharding:
            arrays[n] = jax.block_until_ready(jax.device_put(arrays[n], wanted.sharding))


def _replica_axes(array: Any) -> list[str]:
    """Returns the mesh axes along which several hosts would read the same large shard."""
    sharding = getattr(array, "sharding", None)
    if not isinstance(sharding, jax.NamedSharding) or sharding.memory_kind not in (None, "device"):
        return []
    if math.prod(sharding.shard_shape(array.shape)) * array.dtype.itemsize < _WORTH_SHARING_BYTES:
        return []
    used = jax.tree.leaves(tuple(sharding.spec))
    return [axis for axis in _axes_across_hosts(sharding.mesh) if axis not in used]


@cache
def _axes_across_hosts(mesh: jax.sharding.Mesh) -> list[str]:
    hosts = np.vectorize(lambda device: device.process_index)(mesh.devices)
    return [axis for n, axis in enumerate(mesh.axis_names) if np.diff(hosts, axis=n).any()]


def _split_further(array: Any, axes: list[str], chunk: tuple[int, ...]) -> jax.NamedSharding:
    """Gives each axis to the dimension where that leaves a device the least to read, if any."""
    sharding, shard = array.sharding, list(array.sharding.shard_shape(array.shape))
    spec = [
        jax.tree.leaves(names) for names in (*sharding.spec, *[None] * array.ndim)[: array.ndim]
    ]

    def share_read(dimension: int, ways: int) -> float:  # a chunk is read whole
        size, step = shard[dimension], chunk[dimension]
        return math.ceil(size / ways / step) / math.ceil(size / step) if size % ways == 0 else 1

    for axis in axes if len(chunk) == array.ndim else ():
        ways = sharding.mesh.shape[axis]
        share, dimension = min((share_read(n, ways), n) for n in range(array.ndim))
        if share < 1:
            spec[dimension].append(axis)
            shard[dimension] //= ways
    return sharding.update(spec=jax.P(*(tuple(names) or None for names in spec)))
