"""The host memory that snapshots take, and whether a host has it."""

import math

import jax

from shoal.compilation.abstract_stage import AbstractStage
from shoal.job.cluster import Cluster
from shoal.parallel.memory_spaces import shard_bytes
from shoal_dashboards.units import format_bytes

_KEPT = 2  # one is whole while the next is written
_USABLE = 0.9  # of a host's memory; Ray kills processes at 95%


def snapshot_bytes(stage: AbstractStage, cluster: Cluster) -> int:
    """Returns an upper bound for one host: its own shards, and its buddy's if those differ."""
    arrays, layout = jax.tree.leaves((stage.model, stage.carry)), stage.layout
    tiles = [a.size // max(1, math.prod(a.sharding.shard_shape(a.shape))) for a in arrays]
    share = sum(
        shard_bytes(array) * min(count, cluster.devices_per_host)
        for array, count in zip(arrays, tiles, strict=True)
    )
    if layout.slices > 1:  # the buddy is in the same place of another slice
        is_replica = stage.spec.mesh.across_slices == "data"
    else:  # it is half a slice away, and `data` is the outermost axis
        is_replica = cluster.hosts_per_slice == 1 or layout.sizes["data"] % 2 == 0
    return _KEPT * share * (1 if is_replica or max(tiles, default=1) == 1 else 2)


def why_no_room(needed: int, in_use: int, host: int | None) -> str | None:
    if host is None or in_use + needed <= _USABLE * host:
        return None
    spare = max(0, int(_USABLE * host) - in_use)
    return (
        f"they need {format_bytes(needed)} of each host, which has {format_bytes(spare)} to spare"
    )
