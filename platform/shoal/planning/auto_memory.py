"""`memory.mode: auto`: the fastest rung and micro-batch that fit, and the step after a failure."""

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
    """A model on a cluster of one size."""

    trainer: Trainer
    shapes: Model
    cluster: Cluster
    slices: int
    room: Capacity

    def layout(self, spec: StageSpec) -> Layout:
        return Layout.of(spec, self.cluster, self.slices)

    def abstract_stage(self, spec: StageSpec) -> AbstractStage:
        return AbstractStage(self.trainer, self.shapes, spec, self.layout(spec))

    def estimate(self, spec: StageSpec) -> MemoryEstimate:
        return estimate(self.abstract_stage(spec))

    def attempts(self, spec: StageSpec) -> list[StageSpec]:
        """The stage as it should run, and then as it should after each out-of-memory failure."""
        if spec.memory.mode != "auto":
            return [spec]
        rungs, sizes = self._rungs(spec), list(self._microbatch_sizes(spec))

        def fits(rung: str, size: int) -> bool:
            return self.estimate(with_mode(spec, rung, size)).fits(self.cluster, self.room)

        rung = next((rung for rung in rungs if fits(rung, sizes[-1])), rungs[-1])
        size = next((size for size in sizes[:-1] if fits(rung, size)), sizes[-1])
        climb = [(higher, size) for higher in rungs[rungs.index(rung) :]]
        climb += [(rungs[-1], smaller) for smaller in sizes if smaller < size]
        return [with_mode(spec, rung, size) for rung, size in climb]

    def _rungs(self, spec: StageSpec) -> list[str]:
        """Two are the same if they differ only in what is given singly, or the trainer ignores."""
        honoured = getattr(self.trainer.stage(spec, self.layout(spec)), "honours", ())
        rungs: dict[tuple[object, ...], str] = {}
        for mode in MODES:
            savings = with_mode(spec, mode, None).memory.policy._asdict()
            rungs.setdefault(tuple(v for key, v in savings.items() if key in honoured), mode)
        return list(rungs.values())

    def _microbatch_sizes(self, spec: StageSpec) -> Iterator[int]:
        size = self.layout(spec).microbatch_size
        while size > 1:
            yield size
            size = math.ceil(size / 2)
        yield 1


def with_mode(spec: StageSpec, mode: str, microbatch_size: int | None) -> StageSpec:
    memory = spec.memory.model_copy(update={"mode": mode})
    data = spec.data.model_copy(update={"microbatch_size": microbatch_size})
    return spec.model_copy(update={"memory": memory, "data": data})
