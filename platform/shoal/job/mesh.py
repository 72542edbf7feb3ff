"""The `mesh` block of a job."""

import math
from typing import Any, Literal, Self

from pydantic import field_validator, model_validator

from shoal.job.limits import MAX_DEVICES
from shoal.job.section import Section, problem

# Ordered from the slowest interconnect to the fastest.
AXES = ("data", "pipeline", "fsdp", "expert", "context", "tensor_transpose", "tensor")
ExpertAxis = Literal["data", "fsdp", "expert", "context", "tensor_transpose", "tensor"]


class Mesh(Section):
    data: int = 1
    """The data-parallel degree is the number of model replicas in a slice. One mesh axis may be
    `-1`, and takes the devices that the others leave; see [Parallelism](parallelism.md)."""
    pipeline: int = 1
    """The pipeline-parallel degree is the number of pipeline stages over which the layers are
    split."""
    fsdp: int = -1
    """The FSDP degree is the number of devices over which weights, gradients and optimizer state
    are sharded. `-1` takes the devices that the other axes leave."""
    expert: int = 1
    """The expert-parallel degree is the number of devices over which each layer's experts are
    split."""
    context: int = 1
    """The context-parallel degree is the number of devices over which each sequence is split."""
    tensor: int = 1
    """The tensor-parallel degree is the number of devices over which attention heads and the
    feed-forward hidden dimension are split."""
    tensor_transpose: int = 1
    """The model dimension of feed-forward and expert weights is split over this many devices. In
    attention they act as more context parallelism."""
    across_slices: Literal["data", "fsdp"] = "data"
    """With several slices, `data` gives each slice its own replica, and `fsdp` shards the weights
    across the slices too."""
    expert_axes: tuple[ExpertAxis, ...] = ("expert",)
    """The experts are split over the devices of these mesh axes: any of `data`, `fsdp`, `expert`,
    `context`, `tensor_transpose` and `tensor`. The default is `[expert]`."""
    use_ring_of_experts: bool = False
    """With `true`, tokens reach their experts by an all-gather and return by a reduce-scatter. With
    `false`, they go both ways by all-to-all."""

    def sizes(self, devices: int) -> dict[str, int]:
        """Returns the size of each axis in a slice of `devices` devices, with -1 resolved."""
        given = {axis: getattr(self, axis) for axis in AXES}
        taken = abs(math.prod(given.values()))
        left = 1 if devices % taken else devices // taken
        return {axis: left if size == -1 else size for axis, size in given.items()}

    @field_validator(*AXES)
    @classmethod
    def _check_size(cls, size: int) -> int:
        if not (size == -1 or 1 <= size <= MAX_DEVICES):
            raise ValueError(
                f"should be a number of devices, at most {MAX_DEVICES:,}, "
                "or -1 for those that are left"
            )
        return size

    @field_validator("expert_axes", mode="before")
    @classmethod
    def _as_axes(cls, given: Any) -> Any:
        if isinstance(given, list | tuple) and not 0 < len(given) == len({*map(str, given)}):
            raise ValueError("should name one axis or more, each once")
        return [given] if isinstance(given, str) else given

    @model_validator(mode="after")
    def _check_free_axes(self) -> Self:
        if len(free := [axis for axis in AXES if getattr(self, axis) == -1]) > 1:
            remedy = f"only one axis can be -1, and {' and '.join(free)} are; give the others sizes"
            raise problem(free[0], -1, remedy)
        return self
