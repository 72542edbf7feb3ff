"""How a number of slices becomes a mesh, and how a batch and a parameter spread over it."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from shoal.job.cluster import Cluster
from shoal.job.schema import AXES, Stage

Axes = tuple[str, ...]
_SHARING_ROWS = ("context", "tensor_transpose", "tensor")  # the other axes split the batch


@dataclass(frozen=True)
class Layout:
    """The mesh's axes are factors of the job's: `fsdp: 6` is two axes, of 3 and of 2 devices.

    A dimension that only one factor divides is still sharded over that one.
    """

    sizes: dict[str, int]  # of the mesh's axes, outermost first
    factors: dict[str, Axes]  # the mesh's axes behind each of the job's, and behind `experts`
    slices: int
    microbatches: int
    rows: int  # of the global batch, with the empty rows that make it divide
    accelerator: str = "cpu"

    @classmethod
    def of(cls, stage: Stage, cluster: Cluster, slices: int) -> "Layout":
        """For a mesh that `check_mesh` accepts."""
        mesh, outer = stage.mesh, _factored("slice", slices)
        sizes, factors = dict(outer), {}
        for axis, size in mesh.sizes(cluster.hosts_per_slice * cluster.devices_per_host).items():
            parts = _factored(axis, size) if axis == "fsdp" else {axis: size}
            sizes, factors[axis] = sizes | parts, tuple(parts)
        # Within a slice, so that the experts divide however many slices there are.
        factors["experts"] = tuple(f for a in AXES if a in mesh.expert_axes for f in factors[a])
        factors[mesh.across_slices] = (*outer, *factors[mesh.across_slices])

        shares = math.prod(size for axis, size in sizes.items() if axis not in _SHARING_ROWS)
        per_device = math.ceil(stage.data.batch_size / shares)
        microbatches = math.ceil(per_device / (stage.data.microbatch_size or per_device))
        rows = shares * microbatches * math.ceil(per_device / microbatches)
        return cls(sizes, factors, slices, microbatches, rows, cluster.accelerator)

    @property
    def devices(self) -> int:
        return math.prod(self.sizes.values())

    @property
    def batch_axes(self) -> Axes:
        return tuple(axis for axis in self.sizes if axis not in _SHARING_ROWS)

    @property
    def slice_axes(self) -> Axes:
        """Those within a slice."""
        return tuple(axis for axis in self.sizes if not axis.startswith("slice"))

    def size(self, axis: str) -> int:
        """The number of devices along one of the job's axes, over all slices."""
        return self._product(self.factors[axis])

    def fit(self, wanted: Sequence[str | Axes | None], shape: Sequence[int]) -> list[Axes | None]:
        """For each dimension, the most devices among its wanted, unused axes that divide it."""
        fitted: list[Axes | None] = []
        free = {axis for axis, size in self.sizes.items() if size > 1}
        for axes, length in zip(wanted, shape, strict=False):
            names = (axes,) if isinstance(axes, str) else axes or ()
            factors = [f for name in names for f in self.factors[name] if f in free]
            subsets = (
                s for n in range(len(factors) + 1) for s in itertools.combinations(factors, n)
            )
            best = max((s for s in subsets if length % self._product(s) == 0), key=self._product)
            fitted.append(best or None)
            free -= set(best)
        return fitted

    def __str__(self) -> str:
        shown = [a for a in AXES if a in ("data", "fsdp", "expert") or self.size(a) > 1]
        shown += ["experts"] * (self.size("experts") != self.size("expert"))
        return " ".join(f"{axis}={self.size(axis)}" for axis in shown)

    def _product(self, axes: Axes) -> int:
        return math.prod(self.sizes[axis] for axis in axes)


def _factored(name: str, size: int) -> dict[str, int]:
    power_of_two = size & -size
    if power_of_two in (1, size):
        return {name: size}
    return {f"{name}_odd": size // power_of_two, name: power_of_two}
