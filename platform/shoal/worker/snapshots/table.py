"""The table at the end of a share: a checksum for each tile, and then JSON that says what it is.

A share is read only by the launch that wrote it, so this is no stored format.
"""

import json
import struct
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import xxhash

from shoal.worker.snapshots.tiling import Position, Tiled, Tiling

_COUNT = struct.Struct("Q")


class Tile(NamedTuple):
    name: str
    position: Position
    offset: int


def checksum(data: np.ndarray | bytes) -> int:
    return xxhash.xxh3_64_intdigest(data)  # type: ignore[arg-type]


def describe(tiling: Tiling, tiles: list[Tile]) -> bytes:
    """Returns the part of the table that is the same in every snapshot of a stage."""
    return json.dumps([tiling.arrays, tiling.mesh_shape, tiling.shares, tiles]).encode()


def encode(checksums: np.ndarray, description: bytes) -> bytes:
    return _COUNT.pack(len(checksums)) + checksums.tobytes() + description


@dataclass(frozen=True)
class Table:
    tiling: Tiling
    tiles: dict[tuple[str, Position], tuple[int, int]]  # the offset and checksum of each

    @classmethod
    def decode(cls, data: bytes) -> Self:
        checksums = np.frombuffer(data, np.uint64, _COUNT.unpack_from(data)[0], _COUNT.size)
        arrays, mesh_shape, shares, tiles = json.loads(data[_COUNT.size + checksums.nbytes :])
        return cls(
            Tiling({name: Tiled(*array) for name, array in arrays.items()}, mesh_shape, shares),
            {
                (name, tuple(position)): (offset, expected)
                for (name, position, offset), expected in zip(
                    tiles, checksums.tolist(), strict=True
                )
            },
        )
