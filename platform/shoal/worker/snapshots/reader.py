"""Restores a snapshot onto any mesh, from this host's memory and from that of others."""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache, cached_property, lru_cache, partial
from typing import Any

import jax
import numpy as np

from shoal.worker.protocol import Share, SnapshotId
from shoal.worker.snapshots import messages
from shoal.worker.snapshots.host_link import HostLink
from shoal.worker.snapshots.messages import BLOCK_BYTES
from shoal.worker.snapshots.table import Table, checksum
from shoal.worker.snapshots.tiling import Box, Position, is_key, local_boxes, named_leaves, raw

_THREADS = 8  # checksumming and copying release the GIL


class SnapshotDamaged(Exception):
    """No host has a sound copy of some tile."""


class _Copy:
    """One host's copy of a share. `read` takes a start and a stop."""

    def __init__(self, share: Share, read: Callable[[int, int], np.ndarray]) -> None:
        self.share, self._read = share, read

    @cached_property
    def table(self) -> Table | None:
        data = self._read(self.share.table_at, self.share.size)
        return Table.decode(data.tobytes()) if checksum(data) == self.share.checksum else None

    def tile(self, name: str, position: Position) -> np.ndarray | None:
        if not self.table:
            return None
        (offset, expected), tiling = self.table.tiles[name, position], self.table.tiling
        data = self._read(offset, offset + tiling.tile_bytes(name))
        if checksum(data) != expected:
            return None
        return data.view(tiling.arrays[name].dtype).reshape(tiling.tile_shape(name))


class SnapshotReader:
    def __init__(self, host: HostLink, snapshot: SnapshotId) -> None:
        self._host = host
        self._local = {
            share.index: _Copy(share, partial(_slice, buffer))
            for share, buffer in host.local_shares(snapshot).items()
        }
        self._remote = cache(self._locate)
        self._block = lru_cache(16)(self._fetch)  # small tiles follow each other in a block
        self.passed_over = False  # a copy was damaged or gone, and another served
        tables = (copy.table for copy in self._copies([*self._local, 0]))
        self._tiling = self._first_sound(tables, "its table").tiling

    def restore(self, abstract: Any) -> Any:
        leaves = named_leaves(abstract)
        with ThreadPoolExecutor(min(_THREADS, os.cpu_count() or 1)) as pool:
            arrays = list(pool.map(self._array, leaves, leaves.values()))
        return jax.block_until_ready(jax.tree.unflatten(jax.tree.structure(abstract), arrays))

    def _array(self, name: str, abstract: jax.ShapeDtypeStruct) -> jax.Array:
        wanted, stored = raw(abstract), self._tiling.arrays.get(name)
        if not stored or (tuple(stored.shape), stored.dtype) != (wanted.shape, wanted.dtype.name):
            raise SnapshotDamaged(f"it has no {name} of the shape {wanted.shape}")
        region, kind = cache(partial(self._region, name)), wanted.sharding.memory_kind
        shards = [_put(region(box), device, kind) for device, box in local_boxes(wanted).items()]
        array = jax.make_array_from_single_device_arrays(wanted.shape, wanted.sharding, shards)
        return jax.random.wrap_key_data(array, dtype=abstract.dtype) if is_key(abstract) else array

    def _region(self, name: str, box: Box) -> np.ndarray:
        tiles = list(self._tiling.covering(name, box))
        if [covered for _, covered in tiles] == [box]:
            return self._tile(name, tiles[0][0])
        region = np.empty([stop - start for start, stop in box], self._tiling.arrays[name].dtype)
        for position, covered in tiles:
            region[_overlap(box, covered)] = self._tile(name, position)[_overlap(covered, box)]
        return region

    def _tile(self, name: str, position: Position) -> np.ndarray:
        copies = self._copies(self._tiling.holders(name, position))
        path = name.partition("/")[2]  # within the model or the carry
        return self._first_sound((copy.tile(name, position) for copy in copies), path)

    def _first_sound(self, candidates: Iterable[Any], what: str) -> Any:
        for candidate in candidates:
            if candidate is not None:
                return candidate
            self.passed_over = True
        raise SnapshotDamaged(f"no host has a sound copy of {what}")

    def _copies(self, shares: list[int]) -> Iterator[_Copy]:
        """Yields this host's first. Each rank starts at another share, to spread the load."""
        yield from (copy for index, copy in self._local.items() if index in shares)
        start = jax.process_index() % len(shares)
        for index in shares[start:] + shares[:start]:
            yield from self._remote(index)

    def _locate(self, index: int) -> list[_Copy]:
        holders = self._host.ask(messages.Locate(index))
        return [_Copy(share, partial(self._read_remote, host, share)) for host, share in holders]

    def _read_remote(self, host: str, share: Share, start: int, stop: int) -> np.ndarray:
        offsets = range(start - start % BLOCK_BYTES, stop, BLOCK_BYTES)
        blocks = (self._block(host, share, at)[max(0, start - at) : stop - at] for at in offsets)
        return np.frombuffer(b"".join(blocks), np.uint8)

    def _fetch(self, host: str, share: Share, offset: int) -> memoryview:
        return memoryview(self._host.ask(messages.Fetch(host, share, offset)))


def _slice(buffer: np.ndarray, start: int, stop: int) -> np.ndarray:
    return buffer[start:stop]


def _overlap(box: Box, other: Box) -> tuple[slice, ...]:
    """Returns the part of `box` that lies in `other`, as an index into `box`."""
    return tuple(
        slice(max(start, low) - start, min(stop, high) - start)
        for (start, stop), (low, high) in zip(box, other, strict=True)
    )


def _put(values: np.ndarray, device: jax.Device, memory_kind: str | None) -> jax.Array:
    shard = jax.device_put(
        values, jax.sharding.SingleDeviceSharding(device, memory_kind=memory_kind)
    )
    # A CPU device keeps NumPy's memory whatever it is told, and later snapshots overwrite that.
    return jax.device_put(shard, may_alias=False) if device.platform == "cpu" else shard
