"""The `mesh` block of a job."""

import math
from typing import Any, Literal, Self

from pydantic import (
    field_validator,
    model_validator,
)

from shoal.job.section import Section, problem

# From the slowest links to the fastest.
AXES = ("data", "pipeline", "fsdp", "expert", "context", "tensor_transpose", "tensor")
ExpertAxis = Literal["data", "fsdp", "expert", "context", "tensor_transpose", "tensor"]


class Mesh(Section):
    data: int = 1
    """Devices of a slice along this axis: replicas. The one axis at `-1` takes those that are left;
    see [Parallelism](parallelism.md)."""
    pipeline: int = 1
    """Stages of the MoE layers."""
    fsdp: int = -1
    """Shards of the weights."""
    expert: int = 1
    """Shares of the experts."""
    context: int = 1
    """Parts of each sequence."""
    tensor: int = 1
    """Parts of the heads and of the hidden dimensions."""
    tensor_transpose: int = 1
    """Parts of the feed-forward weights' model dimension."""
    across_slices: Literal["data", "fsdp"] = "data"
    """The axis that more slices multiply: `data` or `fsdp`."""
    expert_axes: tuple[ExpertAxis, ...] = ("expert",)
    """The axes over whose devices the experts are spread: any but `pipeline`. Default:
    `[expert]`."""
    use_ring_of_experts: bool = False
    """Gather tokens at the experts, instead of an all-to-all."""

    def sizes(self, devices: int) -> dict[str, int]:
        """Of each axis, in a slice of so many devices."""
        given = {axis: getattr(self, axis) for axis in AXES}
        taken = abs(math.prod(given.values()))
        left = 1 if devices % taken else devices // taken
        return {axis: left if size == -1 else size for axis, size in given.items()}

    @field_validator(*AXES)
    @classmethod
    def _check_size(cls, size: int) -> int:
        if not (size == -1 or 1 <= size <= 10**8):
            raise ValueError("should be a number of devices, or -1 for those that are left")
        return size

    @field_validator("expert_axes", mode="before")
    @classmethod
    def _as_axes(cls, given: Any) -> Any:
        if isinstance(given, list | tuple) and {*map(given.count, given)} != {1}:
            raise ValueError("should name one axis or more, each once")
        return [given] if isinstance(given, str) else given

    @model_validator(mode="after")
    def _check_free_axes(self) -> Self:
        if len(free := [axis for axis in AXES if getattr(self, axis) == -1]) > 1:
            remedy = f"only one axis can be -1, and {' and '.join(free)} are; give the others sizes"
            raise problem(free[0], -1, remedy)
        return self
