"""Copies one host's shards of a stage's state into a buffer."""

from collections.abc import Collection
from typing import Any

import jax
import numpy as np

from shoal.trainer import Carry, Model
from shoal.worker.protocol import Share, SnapshotId
from shoal.worker.snapshots import table
from shoal.worker.snapshots.table import Tile
from shoal.worker.snapshots.tiling import Tiling, is_key, local_boxes, named_leaves, raw

_ALIGNMENT = 64


class ShareWriter:
    def __init__(self, model: Model, carry: Carry, frozen: Collection[str]) -> None:
        """Takes the abstract state, and the model's arrays that each buffer needs only once."""
        abstract, mesh = (model, carry), next(iter(model.values())).sharding.mesh
        ranks = np.reshape([d.process_index for d in mesh.devices.flat], mesh.devices.shape)
        self._tiling = tiling = Tiling.of(abstract, mesh.axis_names, ranks)
        self._share_of = dict(zip(ranks.ravel().tolist(), tiling.shares, strict=True))
        self.index, self._count = self._share_of[jax.process_index()], max(tiling.shares) + 1
        self._tiles: list[tuple[Tile, jax.Device]] = []
        self._table_at = 0
        for name, array in named_leaves(abstract).items():
            for box, device in {box: d for d, box in local_boxes(raw(array)).items()}.items():
                for position, _ in tiling.covering(name, box):  # one, unless the array is empty
                    self._tiles.append((Tile(name, position, self._table_at), device))
                    self._table_at += -(-tiling.tile_bytes(name) // _ALIGNMENT) * _ALIGNMENT
        self._description = table.describe(tiling, [tile for tile, _ in self._tiles])
        self._checksums = np.zeros(len(self._tiles), np.uint64)
        self.size = self._table_at + len(table.encode(self._checksums, self._description))
        self._frozen = set(named_leaves((dict.fromkeys(frozen, 0), {})))
        self._filled: list[np.ndarray] = []  # the two buffers that took the latest snapshots
        self._copied: list[int] = []  # the tiles that the latest one changed

    def is_replica_of(self, rank: int) -> bool:
        return self._share_of[rank] == self.index

    def copy(self, state: Any, buffer: np.ndarray) -> None:
        """Returns once the state may be donated."""
        skipped = self._frozen if any(buffer is filled for filled in self._filled) else ()
        self._filled = [*self._filled[-1:], buffer]
        self._copied = [n for n, (tile, _) in enumerate(self._tiles) if tile.name not in skipped]
        shards = {
            (name, shard.device): shard.data
            for name, array in named_leaves(state).items()
            if name not in skipped
            for shard in (jax.random.key_data(array) if is_key(array) else array).addressable_shards
        }
        wanted = [
            (tile, shards[tile.name, d]) for tile, d in (self._tiles[n] for n in self._copied)
        ]
        for _, shard in wanted:
            shard.copy_to_host_async()
        for tile, shard in wanted:
            self._bytes(tile, buffer).view(shard.dtype).reshape(shard.shape)[...] = shard

    def finish(self, snapshot: SnapshotId, buffer: np.ndarray) -> Share:
        """Checksums what `copy` wrote. Training may go on meanwhile."""
        for number in self._copied:
            self._checksums[number] = table.checksum(self._bytes(self._tiles[number][0], buffer))
        encoded = table.encode(self._checksums, self._description)
        buffer[self._table_at : self.size] = np.frombuffer(encoded, np.uint8)
        where = self.size, self._table_at
        return Share(snapshot, self.index, self._count, *where, table.checksum(encoded))

    def _bytes(self, tile: Tile, buffer: np.ndarray) -> np.ndarray:
        return buffer[tile.offset : tile.offset + self._tiling.tile_bytes(tile.name)]
