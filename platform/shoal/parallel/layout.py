"""How a number of slices becomes a mesh, and how a batch and a parameter are sharded over it."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from shoal.job.cluster import Cluster
from shoal.job.mesh import AXES
from shoal.job.schema import StageConfig

Axes = tuple[str, ...]
_SPLITTING_BATCH = ("data", "pipeline", "fsdp", "expert")  # devices along the others share examples
_FACTORED = ("fsdp", "expert", "context")


@dataclass(frozen=True)
class Layout:
    """The mesh's axes are factors of the job's: `fsdp: 12` is axes of 2, 2 and 3 devices.

    A dimension that only some factors divide is still sharded over those.
    """

    sizes: dict[str, int]  # of the mesh's axes, outermost first
    factors: dict[str, Axes]  # the mesh's axes behind each of the job's, and behind `experts`
    slices: int
    microbatches: int
    rows: int  # the global batch size, with the padding examples that make it divide
    accelerator: str = "cpu"
    devices_per_host: int = 1

    @classmethod
    def of(cls, stage: StageConfig, cluster: Cluster, slices: int) -> "Layout":
        """Expects a mesh that `check_mesh` accepts."""
        mesh, outer = stage.mesh, _factored("slice", slices)
        sizes, factors = dict(outer), {}
        for axis, size in mesh.sizes(cluster.hosts_per_slice * cluster.devices_per_host).items():
            parts = _factored(axis, size) if axis in _FACTORED else {axis: size}
            sizes, factors[axis] = sizes | parts, tuple(parts)
        # Within a slice, so that the experts divide however many slices there are.
        factors["experts"] = tuple(f for a in AXES if a in mesh.expert_axes for f in factors[a])
        factors[mesh.across_slices] = (*outer, *factors[mesh.across_slices])

        shares = math.prod(sizes[f] for axis in _SPLITTING_BATCH for f in factors[axis])
        per_device = math.ceil(stage.data.batch_size / shares)
        microbatches = math.ceil(per_device / (stage.data.microbatch_size or per_device))
        rows = shares * microbatches * math.ceil(per_device / microbatches)
        hardware = cluster.accelerator, cluster.devices_per_host
        return cls(sizes, factors, slices, microbatches, rows, *hardware)

    @property
    def devices(self) -> int:
        return math.prod(self.sizes.values())

    @property
    def batch_axes(self) -> Axes:
        return tuple(f for f in self.sizes if any(f in self.factors[a] for a in _SPLITTING_BATCH))

    @property
    def microbatch_size(self) -> int:
        """The number of examples that a device works on at once."""
        return self.rows // self.microbatches // self.devices_along(self.batch_axes)

    @property
    def slice_axes(self) -> Axes:
        """The mesh's axes within a slice."""
        return tuple(axis for axis in self.sizes if not axis.startswith("slice"))

    @property
    def host_axes(self) -> Axes:
        """The innermost axes, as far as they lie within one host."""
        axes = self.slice_axes
        while self.devices_per_host % self.devices_along(axes):
            axes = axes[1:]
        return axes

    def devices_along(self, axes: Axes) -> int:
        """Takes the mesh's axes."""
        return math.prod(self.sizes[axis] for axis in axes)

    def size(self, axis: str) -> int:
        """Returns the number of devices along one of the job's axes, over all slices."""
        return self.devices_along(self.factors[axis])

    def size_in_slice(self, axis: str) -> int:
        return self.devices_along(tuple(f for f in self.factors[axis] if f in self.slice_axes))

    def fit(self, wanted: Sequence[str | Axes | None], shape: Sequence[int]) -> list[Axes | None]:
        """Returns, for each dimension, the unused factors of its wanted axes that divide it."""
        named = map(as_axes, wanted)
        factors = [[factor for name in names for factor in self.factors[name]] for names in named]
        return dividing(factors, shape, self.sizes)

    def __str__(self) -> str:
        shown = [a for a in AXES if a in ("data", "fsdp", "expert") or self.size(a) > 1]
        shown += ["experts"] * (self.size("experts") != self.size("expert"))
        return " ".join(f"{axis}={self.size(axis)}" for axis in shown)


def as_axes(entry: str | Sequence[str] | None) -> Axes:
    """Takes one dimension's entry in a `PartitionSpec`."""
    return (entry,) if isinstance(entry, str) else tuple(entry or ())


def axes_by_dimension(spec: Iterable[Any], ndim: int) -> list[Axes]:
    """Takes a `PartitionSpec`, which may leave out the last dimensions."""
    return [as_axes(entry) for entry in (*spec, *[None] * ndim)[:ndim]]


def dividing(
    wanted: Sequence[Sequence[str]], shape: Sequence[int], sizes: Mapping[str, int]
) -> list[Axes | None]:
    """Gives each of the mesh's axes to the first dimension that wants it and that it divides."""
    fitted: list[Axes | None] = []
    free = {axis for axis, size in sizes.items() if size > 1}
    for axes, length in zip(wanted, shape, strict=False):
        taken = []
        for axis in axes:
            if axis in free and length % sizes[axis] == 0:
                taken.append(axis)
                free.remove(axis)
                length //= sizes[axis]
        fitted.append(tuple(taken) or None)
    return fitted


def prime_factors(size: int) -> list[int]:
    primes = []
    for prime in range(2, size + 1):
        while size % prime == 0:
            primes.append(prime)
            size //= prime
    return primes


def _factored(name: str, size: int) -> dict[str, int]:
    primes = prime_factors(size) or [1]
    return {f"{name}_{n}" if n else name: prime for n, prime in enumerate(primes)}
