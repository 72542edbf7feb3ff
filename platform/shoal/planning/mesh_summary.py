"""Describes a mesh: which devices each host has on each axis, and the parameters' shardings."""

import itertools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from shoal.compilation.abstract_stage import AbstractStage
from shoal.job.cluster import Cluster
from shoal.job.mesh import AXES
from shoal.parallel.device_mesh import arranged
from shoal.parallel.layout import Axes, Layout, axes_by_dimension
from shoal.planning.hardware import type_of
from shoal.planning.rates import TPU_KINDS


@dataclass(frozen=True)
class _Device:
    """The attributes of a device that JAX reads when it arranges a mesh."""

    id: int
    process_index: int
    slice_index: int
    platform: str = "cpu"
    device_kind: str = "cpu"
    coords: tuple[int, ...] = ()
    core_on_chip: int = 0


def describe_mesh(abstract: AbstractStage, cluster: Cluster) -> dict[str, Any]:
    layout, mesh = abstract.layout, abstract.spec.mesh
    grid = arranged(layout, _devices(cluster, layout.slices))
    hosts = np.vectorize(lambda device: device.process_index)(grid)
    indices = dict(zip(("slice", *AXES), np.indices(grid.shape), strict=True))
    across = mesh.across_slices
    coordinates = {axis: indices[axis] for axis in AXES}
    coordinates[across] = indices["slice"] * layout.size_in_slice(across) + indices[across]

    def group(axes: tuple[str, ...], over_slices: bool = False) -> dict[str, Any]:
        """Describes the groups of devices that differ only along these axes."""
        along = [1 + AXES.index(axis) for axis in axes]
        spread = np.ptp(hosts, tuple(along)).any()
        crosses = "slices" if over_slices else "hosts" if spread else None
        others = [n for n in range(grid.ndim) if n not in along]
        numbers = np.ravel_multi_index(
            np.indices(grid.shape)[others], [grid.shape[n] for n in others]
        )
        size = math.prod(grid.shape[n] for n in along) * (layout.slices if over_slices else 1)
        return {"size": size, "crosses": crosses, "numbers": numbers}

    axes = {axis: group((axis,), axis == across and layout.slices > 1) for axis in AXES}
    groups = {"experts": group(mesh.expert_axes), "context": group(("context",))}
    columns = {axis: coordinates[axis] for axis in AXES if axes[axis]["size"] > 1}
    columns |= {f"{name} group": g["numbers"] for name, g in groups.items() if g["size"] > 1}
    order = np.argsort([device.id for device in grid.flat])
    by_host = {
        n: a.ravel()[order].reshape(-1, cluster.devices_per_host) for n, a in columns.items()
    }
    for described in (*axes.values(), *groups.values()):
        del described["numbers"]
    return {
        "axes": axes,
        "groups": groups | {"experts": groups["experts"] | {"axes": list(mesh.expert_axes)}},
        "hosts": [
            {"slice": host // cluster.hosts_per_slice, "rank": host}
            | {"devices": {name: values[host].tolist() for name, values in by_host.items()}}
            for host in range(layout.slices * cluster.hosts_per_slice)
        ],
        "parameters": [_sharding(path, array, layout) for path, array in abstract.model.items()],
    }


def _devices(cluster: Cluster, slices: int) -> list[_Device]:
    each, hosts = cluster.devices_per_host, cluster.hosts_per_slice
    if not cluster.topology:
        return [_Device(n, n // each, n // each // hosts) for n in range(slices * hosts * each)]
    sides = [*map(int, cluster.topology.split("x")), 1][:3]
    # A host has two by two chips. The first coordinate runs fastest.
    chips = [coords[::-1] for coords in itertools.product(*map(range, sides[::-1]))]
    chips.sort(key=lambda coords: (coords[2], coords[1] // 2, coords[0] // 2))
    kind = TPU_KINDS[type_of(cluster)]
    return [
        _Device(n, n // each, n // len(chips), "tpu", kind, chips[n % len(chips)])
        for n in range(slices * len(chips))
    ]


def _sharding(path: str, array: Any, layout: Layout) -> dict[str, Any]:
    def split(factors: Axes) -> dict[str, int]:
        sizes = {a: [layout.sizes[f] for f in factors if f in layout.factors[a]] for a in AXES}
        return {axis: math.prod(parts) for axis, parts in sizes.items() if parts}

    return {
        "path": path,
        "shape": list(array.shape),
        "dtype": str(array.dtype),
        "split": list(map(split, axes_by_dimension(array.sharding.spec, array.ndim))),
        "shard": list(array.sharding.shard_shape(array.shape)),
    }
