"""Refuses a mesh that does not divide the slice or the model, and finds the nearest that do."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from shoal.errors import JobError
from shoal.job.cluster import Cluster
from shoal.job.mesh import AXES, Mesh

Sizes = Mapping[str, int]
_MOST_MESHES = 100_000  # a large slice can have millions


class Division(NamedTuple):
    """A setting that one of the mesh's axes must divide. `experts` means `mesh.expert_axes`."""

    axis: str
    key: str
    length: int


def check_mesh(mesh: Mesh, cluster: Cluster, divisions: Sequence[Division], at: str) -> None:
    """`at` is the mesh's key in the job."""
    devices = cluster.hosts_per_slice * cluster.devices_per_host
    sizes = mesh.sizes(devices)

    def undivided(sizes: Sizes) -> Iterator[str]:
        return _undivided(mesh, sizes, divisions, at)

    fits_slice = math.prod(sizes.values()) == devices
    if not (faults := list(undivided(sizes)) if fits_slice else [_misfit(mesh, cluster, at)]):
        return
    varied = [axis for axis in AXES if sizes[axis] > 1 or axis in ("fsdp", "data")]
    factorings = itertools.islice(_factorings(devices, len(varied)), _MOST_MESHES)
    meshes = (sizes | dict(zip(varied, f, strict=True)) for f in factorings)
    fitting = sorted((m for m in meshes if not any(undivided(m))), key=partial(_distance, sizes))
    nearest = " or ".join(repr(_overrides(mesh, candidate, at)) for candidate in fitting[:3])
    remedy = f"the nearest that fit: {nearest}" if nearest else f"change {at}.expert_axes"
    raise JobError("; ".join([*faults, remedy]))


def divides(mesh: Mesh, divisions: Sequence[Division]) -> bool:
    """Takes a mesh that has no axis of -1."""
    return not any(_undivided(mesh, mesh.model_dump(), divisions, "mesh"))


def _undivided(mesh: Mesh, sizes: Sizes, divisions: Sequence[Division], at: str) -> Iterator[str]:
    for axis, key, length in divisions:
        axes = mesh.expert_axes if axis == "experts" else (axis,)
        if length % math.prod(sizes[name] for name in axes):
            shown = " times ".join(f"{at}.{name} = {sizes[name]}" for name in axes)
            yield f"{shown} does not divide {key} = {length}"


def _misfit(mesh: Mesh, cluster: Cluster, at: str) -> str:
    given = {a: size for a in AXES if (size := getattr(mesh, a)) != 1 or a == "fsdp"}
    hosts, each = cluster.hosts_per_slice, cluster.devices_per_host
    return (
        f"{', '.join(f'{at}.{axis} = {size}' for axis, size in given.items())}: these need "
        f"{'a multiple of ' * (-1 in given.values())}{abs(math.prod(given.values()))} devices, "
        f"but a slice has {hosts * each} (cluster.hosts_per_slice = {hosts} times "
        f"cluster.devices_per_host = {each})"
    )


def _overrides(mesh: Mesh, sizes: Sizes, at: str) -> str:
    shown = (axis for axis in AXES if (sizes[axis], getattr(mesh, axis)) != (1, 1))
    return " ".join(f"{at}.{axis}={sizes[axis]}" for axis in shown)


def _factorings(number: int, count: int) -> Iterator[tuple[int, ...]]:
    if count == 1:
        yield (number,)
        return
    small = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    for first in sorted({*small, *(number // n for n in small)}):
        yield from ((first, *rest) for rest in _factorings(number // first, count - 1))


def _distance(wanted: Sizes, candidate: Sizes) -> float:
    """`fsdp` gives way most easily. More replicas cost memory, so they come last."""
    cost = {"fsdp": 0.1, "data": 2.0}
    return sum(cost.get(a, 1) * abs(math.log(candidate[a] / wanted[a])) for a in AXES)
