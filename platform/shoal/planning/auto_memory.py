"""`memory.mode: auto`: the fastest mode and micro-batch size that fit, and their fallbacks."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from shoal.compilation.abstract_stage import AbstractStage
from shoal.job.cluster import Cluster
from shoal.job.memory import MODES
from shoal.job.spec import StageSpec
from shoal.parallel.layout import Layout
from shoal.planning.estimate import MemoryEstimate, estimate
from shoal.planning.hardware import Capacity
from shoal.trainer import Model, Trainer


@dataclass(frozen=True)
class MemoryPlanner:
    """Estimates and chooses the memory settings of a model on a cluster of one size."""

    trainer: Trainer
    shapes: Model
    cluster: Cluster
    slices: int
    capacity: Capacity

    def layout(self, spec: StageSpec) -> Layout:
        return Layout.of(spec, self.cluster, self.slices)

    def abstract_stage(self, spec: StageSpec) -> AbstractStage:
        return AbstractStage(self.trainer, self.shapes, spec, self.layout(spec))

    def estimate(self, spec: StageSpec) -> MemoryEstimate:
        return estimate(self.abstract_stage(spec))

    def attempts(self, spec: StageSpec) -> list[StageSpec]:
        """Returns the stage as it should run first, and after each out-of-memory failure."""
        if spec.memory.mode != "auto":
            return [spec]
        modes, sizes = self.distinct_modes(spec), list(self.microbatch_sizes(spec))

        def fits(mode: str, size: int) -> bool:
            return self.estimate(with_mode(spec, mode, size)).fits(self.cluster, self.capacity)

        mode = next((mode for mode in modes if fits(mode, sizes[-1])), modes[-1])
        size = next((size for size in sizes[:-1] if fits(mode, size)), sizes[-1])
        settings = [(smaller_mode, size) for smaller_mode in modes[modes.index(mode) :]]
        settings += [(modes[-1], smaller) for smaller in sizes if smaller < size]
        return [with_mode(spec, mode, size) for mode, size in settings]

    def distinct_modes(self, spec: StageSpec) -> list[str]:
        """Returns the modes that differ in what the trainer supports and the job leaves open."""
        supported = getattr(self.trainer.stage(spec, self.layout(spec)), "honours", ())
        modes: dict[tuple[object, ...], str] = {}
        for mode in MODES:
            policy = with_mode(spec, mode, None).memory.policy._asdict()
            modes.setdefault(tuple(v for key, v in policy.items() if key in supported), mode)
        return list(modes.values())

    def microbatch_sizes(self, spec: StageSpec) -> Iterator[int]:
        size = self.layout(spec).microbatch_size
        while size > 1:
            yield size
            size = math.ceil(size / 2)
        yield 1


def with_mode(spec: StageSpec, mode: str, microbatch_size: int | None) -> StageSpec:
    memory = spec.memory.model_copy(update={"mode": mode})
    data = spec.data.model_copy(update={"microbatch_size": microbatch_size})
    return spec.model_copy(update={"memory": memory, "data": data})
