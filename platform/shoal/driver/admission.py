"""Finds the sizes at which a stage's state alone is more than a device has."""

from dataclasses import replace

from shoal.compilation.abstract_stage import model_shapes
from shoal.driver.preflight import CheckedJob, blamed_on_trainer
from shoal.errors import JobError
from shoal.job.spec import StageSpec
from shoal.planning.auto_memory import MemoryPlanner, with_mode
from shoal.planning.hardware import capacity
from shoal.trainer import HasBlankExamples, build_trainer
from shoal_dashboards.units import format_bytes

_MOST_SIZES = 32  # beyond these, only the largest is tried


def sizes_too_small(checked: CheckedJob) -> list[frozenset[int]]:
    """Returns them for each stage, or raises if no size will do. Temporaries do not count."""
    job, available = checked.job, capacity(checked.job.cluster)
    with blamed_on_trainer(job):
        trainer = build_trainer(job)
        if not (available.device and isinstance(trainer, HasBlankExamples)):
            return [frozenset()] * len(checked.specs)
        planner = MemoryPlanner(trainer, model_shapes(trainer), job.cluster, 1, available)
        return [_too_small(planner, spec, available.device) for spec in checked.specs]


def _too_small(planner: MemoryPlanner, spec: StageSpec, available: int) -> frozenset[int]:
    sizes = range(spec.cluster.slices.min, spec.cluster.slices.max + 1)
    tried = sizes[:1] if spec.mesh.across_slices == "data" else {*sizes[:_MOST_SIZES], sizes[-1]}
    spec = with_mode(spec, "maximum", 1) if spec.memory.mode == "auto" else spec
    needs = {n: replace(planner, slices=n).estimate(spec).state for n in tried}
    if min(needs.values()) > available:
        raise JobError(
            f"stage {spec.name} needs {format_bytes(min(needs.values()))} on each device for its "
            f"weights, gradients and optimizer state alone, and a device has "
            f"{format_bytes(available)}; `shoal plan` says which change would help"
        )
    return frozenset(size for size, state in needs.items() if state > available)
