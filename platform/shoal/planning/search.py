"""`shoal plan --search`: the mesh, memory mode and micro-batch size with the shortest step.

A large slice has thousands of meshes, so this is a local search. From the job's mesh it moves a
factor from one axis to another, for as long as that helps.
"""

import itertools
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from shoal.errors import JobError
from shoal.job.mesh import AXES, Mesh
from shoal.job.spec import StageSpec
from shoal.parallel.layout import prime_factors
from shoal.parallel.validate import divides
from shoal.planning.auto_memory import MemoryPlanner, with_mode
from shoal.planning.estimate import MemoryEstimate, estimate
from shoal.planning.hardware import Capacity
from shoal.planning.step_time import StepTime, rates_of, step_time
from shoal.trainer import LimitsMesh

_SHOWN = 5
_USABLE = 0.8  # of a device's memory, since the estimate runs low by up to a fifth


@dataclass(frozen=True)
class Candidate:
    spec: StageSpec
    memory: MemoryEstimate
    time: StepTime
    excess: float  # the memory that it needs over what there is, or 0 if it fits

    @property
    def rank(self) -> tuple[float, float]:
        return self.excess, self.time.seconds

    def overrides(self, before: Mesh) -> list[str]:
        mesh = self.spec.mesh
        axes = (a for a in AXES if (getattr(mesh, a), getattr(before, a)) != (1, 1))
        values: dict[str, Any] = {f"mesh.{axis}": getattr(mesh, axis) for axis in axes}
        if mesh.expert_axes != before.expert_axes:
            values["mesh.expert_axes"] = f"[{','.join(mesh.expert_axes)}]"
        values["memory.mode"] = self.spec.memory.mode
        values["data.microbatch_size"] = self.spec.data.microbatch_size
        return [f"{self.spec.key(key)}={value}" for key, value in values.items()]


def best_settings(planner: MemoryPlanner, spec: StageSpec) -> list[Candidate]:
    """Returns the fastest settings that were found to fit, each with another mesh and time."""
    if not rates_of(planner.cluster):
        raise JobError("--search needs --target, a known cluster.type, or cluster.device_tflops")
    if not _candidate(planner, spec):
        raise JobError("--search needs a trainer whose stages count their FLOPs")
    devices = planner.cluster.hosts_per_slice * planner.cluster.devices_per_host
    start = spec.mesh.model_copy(update=spec.mesh.sizes(devices))
    best, tried = _best_on(planner, spec, start, None), {start}
    found, previous = [best] if best else [], None
    while best and best is not previous:
        previous = best
        for mesh in _neighbours(previous.spec.mesh):
            if mesh not in tried:
                tried.add(mesh)
                worst = sorted(found, key=lambda c: c.rank)[_SHOWN - 1 : _SHOWN]
                candidate = _best_on(planner, spec, mesh, worst[0] if worst else None)
                if candidate and all(candidate.rank != other.rank for other in found):
                    found.append(candidate)
        best = min(found, key=lambda candidate: candidate.rank)
    return sorted((c for c in found if not c.excess), key=lambda c: c.rank)[:_SHOWN]


def _neighbours(mesh: Mesh) -> Iterator[Mesh]:
    for giver, taker in itertools.permutations(AXES, 2):
        size = getattr(mesh, giver)
        for factor in sorted({*prime_factors(size), size} - {1}):
            yield mesh.model_copy(
                update={giver: size // factor, taker: getattr(mesh, taker) * factor}
            )
    if mesh.context > 1:
        axes = {*mesh.expert_axes, "expert"} ^ {"context"}
        yield mesh.model_copy(update={"expert_axes": tuple(a for a in AXES if a in axes)})


def _best_on(
    planner: MemoryPlanner, spec: StageSpec, mesh: Mesh, to_beat: Candidate | None
) -> Candidate | None:
    """Returns the mesh's fastest setting that fits, or else its smallest."""
    spec, trainer = spec.model_copy(update={"mesh": mesh}), planner.trainer
    if not isinstance(trainer, LimitsMesh):  # the other axes need the trainer's own collectives
        if any(getattr(mesh, axis) > 1 for axis in AXES if axis not in ("data", "fsdp")):
            return None
    elif not divides(mesh, list(trainer.divisions(spec.data))):
        return None
    with suppress(JobError):
        unlimited = with_mode(spec, spec.memory.mode, None)
        modes, sizes = planner.distinct_modes(spec), list(planner.microbatch_sizes(unlimited))

        def at(mode: str, size: int) -> Candidate:
            candidate = _candidate(planner, with_mode(spec, mode, size))
            assert candidate
            return candidate

        fastest = at(modes[0], sizes[0])
        if to_beat and (0, fastest.time.seconds) >= to_beat.rank:
            return None
        if not fastest.excess:
            return fastest
        if (smallest := min(at(modes[-1], 1), fastest, key=lambda c: c.rank)).excess:
            return smallest
        fitting = [smallest]
        for mode in modes:  # a larger micro-batch is never slower, and never smaller
            in_growing_size = (at(mode, size) for size in reversed(sizes))
            fitting += itertools.takewhile(lambda c: not c.excess, in_growing_size)
        return min(fitting, key=lambda candidate: candidate.rank)
    return None


def _candidate(planner: MemoryPlanner, spec: StageSpec) -> Candidate | None:
    abstract, (device, host) = planner.abstract_stage(spec), planner.capacity
    memory, usable = estimate(abstract), Capacity(device and int(_USABLE * device), host)
    needs = zip((memory.device, memory.host(planner.cluster)), usable, strict=True)
    excess = max((need / have - 1 for need, have in needs if have), default=0)
    time = step_time(abstract, memory, planner.cluster)
    return Candidate(spec, memory, time, max(0, excess)) if time else None
