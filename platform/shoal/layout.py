"""How a number of slices becomes a mesh, and how a batch and a parameter spread over it."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from shoal.errors import JobError
from shoal.job.cluster import Cluster
from shoal.job.schema import Mesh, Stage

Axes = tuple[str, ...]


@dataclass(frozen=True)
class Layout:
    """The mesh's axes are factors of the job's: `fsdp: 6` is two axes, of 3 and of 2 devices.

    A dimension that only one factor divides is still sharded over that one.
    """

    sizes: dict[str, int]  # of the mesh's axes, outermost first
    factors: dict[str, Axes]  # the mesh's axes behind each of the job's
    slices: int
    microbatches: int
    rows: int  # of the global batch, with the empty rows that make it divide

    @classmethod
    def of(cls, stage: Stage, cluster: Cluster, slices: int) -> "Layout":
        within = _slice_axes(stage.mesh, cluster)
        outer, fsdp = _factored("slice", slices), _factored("fsdp", within["fsdp"])
        sizes = outer | {"data": within["data"]} | fsdp | {"expert": within["expert"]}
        factors: dict[str, Axes] = {"data": ("data",), "fsdp": tuple(fsdp), "expert": ("expert",)}
        factors[stage.mesh.across_slices] = (*outer, *factors[stage.mesh.across_slices])

        devices = math.prod(sizes.values())
        per_device = math.ceil(stage.data.batch_size / devices)
        microbatches = math.ceil(per_device / (stage.data.microbatch_size or per_device))
        rows = devices * microbatches * math.ceil(per_device / microbatches)
        return cls(sizes, factors, slices, microbatches, rows)

    @property
    def devices(self) -> int:
        return math.prod(self.sizes.values())

    @property
    def batch_axes(self) -> Axes:
        return tuple(self.sizes)

    def size(self, axis: str) -> int:
        """The number of devices along one of the job's axes, over all slices."""
        return self._product(self.factors[axis])

    def fit(self, wanted: Sequence[str | Axes | None], shape: Sequence[int]) -> list[Axes | None]:
        """For each dimension, the most devices among the wanted axes that divide it."""
        fitted: list[Axes | None] = []
        for axes, length in zip(wanted, shape, strict=False):
            names = (axes,) if isinstance(axes, str) else axes or ()
            factors = [f for name in names for f in self.factors[name] if self.sizes[f] > 1]
            subsets = (
                s for n in range(len(factors) + 1) for s in itertools.combinations(factors, n)
            )
            dividing = (subset for subset in subsets if length % self._product(subset) == 0)
            fitted.append(max(dividing, key=self._product) or None)
        return fitted

    def __str__(self) -> str:
        return " ".join(f"{axis}={self.size(axis)}" for axis in self.factors)

    def _product(self, axes: Axes) -> int:
        return math.prod(self.sizes[axis] for axis in axes)


def _factored(name: str, size: int) -> dict[str, int]:
    power_of_two = size & -size
    if power_of_two in (1, size):
        return {name: size}
    return {f"{name}_odd": size // power_of_two, name: power_of_two}


def _slice_axes(mesh: Mesh, cluster: Cluster) -> dict[str, int]:
    devices = cluster.hosts_per_slice * cluster.devices_per_host
    sizes = {"data": mesh.data, "fsdp": mesh.fsdp, "expert": mesh.expert}
    shown = ", ".join(f"mesh.{axis} = {size}" for axis, size in sizes.items())
    free = [axis for axis, size in sizes.items() if size == -1]
    if len(free) > 1:
        raise JobError(f"{shown}: only one axis can be -1; give {free[-1]} a size")
    taken = abs(math.prod(sizes.values()))
    if devices % taken or (not free and taken != devices):
        raise JobError(
            f"{shown}: these need {'a multiple of ' if free else ''}{taken} devices, but a slice "
            f"has {devices} (cluster.hosts_per_slice = {cluster.hosts_per_slice} times "
            f"cluster.devices_per_host = {cluster.devices_per_host}); change the mesh or the slice"
        )
    return sizes | dict.fromkeys(free, devices // taken)
