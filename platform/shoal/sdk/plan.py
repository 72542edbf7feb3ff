"""`shoal plan`: each stage's memory and time, with no cluster, data or weights."""

import math
import tempfile
from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import Any

from shoal.compilation.abstract_stage import model_shapes
from shoal.driver.preflight import blamed_on_trainer, check_job
from shoal.job.loading import JobOrPath, as_job
from shoal.job.mesh import AXES
from shoal.job.schema import Job, StageConfig
from shoal.job.spec import StageSpec
from shoal.planning.auto_memory import MemoryPlanner
from shoal.planning.estimate import MemoryEstimate, estimate
from shoal.planning.hardware import (
    Capacity,
    capacity,
    machine_bytes,
    target_cluster,
    type_of,
)
from shoal.planning.mesh_summary import describe_mesh
from shoal.planning.offline_compiler import OfflineCompiler
from shoal.planning.remedies import remedies
from shoal.planning.search import best_settings
from shoal.planning.snapshot_memory import snapshot_bytes, why_no_room
from shoal.planning.step_time import StepTime, assumptions, step_time
from shoal.pretrained.pins import Pins
from shoal.rundir.directory import RunDirectory
from shoal.trainer import (
    CountsActiveParameters,
    HasBlankExamples,
    build_trainer,
    count_parameters,
    find_trainer,
    tokens_per_step,
)


def plan(
    job: JobOrPath, target: str | None = None, *, compile: bool | None = None, search: bool = False
) -> dict[str, Any]:
    """Returns what `shoal plan --json` prints.

    A `target` such as `v5p-256` replaces the job's cluster.
    By default a TPU target is compiled for, and all else is estimated.
    With `search`, each stage lists the fastest settings that fit, and the default is to estimate.
    """
    job = as_job(job)
    job = given = _on_target(job, target) if target is not None else job
    job = _with_meshes_that_fit(job) if search else job
    if compile is None:
        compile = target is not None and job.cluster.accelerator == "tpu" and not search
    # A started run has its own copy of the source's files. A bucket may be out of reach from here.
    run = RunDirectory(job.run_dir)
    pins = Pins(run, recheck=True) if not run.in_bucket and run.exists() else Pins()
    with pins, tempfile.TemporaryDirectory() as folder:  # for a trainer that must read its data
        job = job.model_copy(update={"run_dir": folder})
        with_data = not hasattr(find_trainer(job.trainer), HasBlankExamples.blank_example.__name__)
        checked = check_job(job, with_weights=False, with_data=with_data, defer=not with_data)
        compiler = OfflineCompiler(job, checked.import_root) if compile else None
        checked.prepare_data()
        with blamed_on_trainer(job):
            trainer = build_trainer(job)
            planner = MemoryPlanner(trainer, model_shapes(trainer), job.cluster, 1, _capacity(job))
            stages = [
                _plan_stage(planner, spec, job, compiler, bool(target))
                | ({"search": _searched(planner, spec, given.stages[spec.index])} if search else {})
                for spec in checked.specs
            ]
    return {
        "name": job.name,
        "method": "compiled" if compile else "estimate",
        "cluster": job.cluster.model_dump(mode="json", exclude_none=True, exclude={"env"}),
        "device_limit_bytes": planner.capacity.device,
        "host_limit_bytes": planner.capacity.host,
        "fits": all(stage["fits"] for stage in stages),
        "stages": stages,
        "assumptions": list(assumptions(job.cluster)),
        "notices": [*checked.notices, *_snapshot_notices(job, stages)],
    }


def _capacity(job: Job) -> Capacity:
    """CPU hosts are taken to be like this machine."""
    available = capacity(job.cluster)
    is_cpu = job.cluster.accelerator == "cpu"
    return available._replace(host=available.host or machine_bytes()) if is_cpu else available


def _on_target(job: Job, target: str) -> Job:
    cluster = target_cluster(target, job.cluster.hosts_per_slice * job.cluster.devices_per_host)
    if type_of(cluster) == type_of(job.cluster) or not job.cluster.type:  # so these still hold
        known = ["host_memory_gib"] + ["gpu_memory_fraction"] * (cluster.accelerator == "gpu")
        cluster = cluster.model_copy(update={key: getattr(job.cluster, key) for key in known})
    if cluster.accelerator == job.cluster.accelerator:
        settings = {"env": job.cluster.env, "compiler_options": job.cluster.compiler_options}
        cluster = cluster.model_copy(update=settings)
    keys = job.model_dump()
    stages = [{k: v for k, v in stage.items() if k != "cluster"} for stage in keys["stages"]]
    return Job(**keys | {"cluster": cluster, "stages": stages})


def _with_meshes_that_fit(job: Job) -> Job:
    """A search must start somewhere, even if the job's mesh was made for another size."""
    devices = job.cluster.hosts_per_slice * job.cluster.devices_per_host

    def fitted(stage: StageConfig) -> StageConfig:
        if math.prod(stage.mesh.sizes(devices).values()) == devices:
            return stage
        axes = dict.fromkeys(AXES, 1) | {"fsdp": -1, "expert_axes": ("expert",)}
        return stage.model_copy(update={"mesh": stage.mesh.model_copy(update=axes)})

    return job.model_copy(update={"stages": type(job.stages)(map(fitted, job.stages))})


def _searched(planner: MemoryPlanner, spec: StageSpec, given: StageConfig) -> list[dict[str, Any]]:
    planner = replace(planner, slices=spec.cluster.slices.min)
    return [
        {"overrides": found.overrides(given.mesh), "device_bytes": found.memory.device}
        | _time_figures(found.time, spec, planner)
        for found in best_settings(planner, spec)
    ]


def _time_figures(time: StepTime | None, spec: StageSpec, planner: MemoryPlanner) -> dict[str, Any]:
    hours = time and time.seconds * spec.steps / 3600
    return {
        "step_time_s": time and time.seconds,
        "step_time_parts_s": time and time.parts,
        "mfu": time and time.mfu,
        "days": hours and hours / 24,
        "device_hours": hours and hours * planner.layout(spec).devices,
    }


def _plan_stage(
    planner: MemoryPlanner,
    spec: StageSpec,
    job: Job,
    compiler: OfflineCompiler | None,
    by_target: bool,
) -> dict[str, Any]:
    """The figures are those of the smallest size, and `sizes` has the largest too."""
    sizes = sorted({spec.cluster.slices.min, spec.cluster.slices.max})
    planners = [replace(planner, slices=slices) for slices in sizes]
    outcomes = [_choose_settings(at_size, spec, compiler) for at_size in planners]
    figures = [_figures(f, *outcome, job) for f, outcome in zip(planners, outcomes, strict=True)]
    chosen, shapes = outcomes[0][0], planners[0].abstract_stage(outcomes[0][0])
    parameters = count_parameters(trainer := planner.trainer, shapes.model)
    active = (
        trainer.active_parameters if isinstance(trainer, CountsActiveParameters) else parameters
    )
    failing = [
        (f, *o)
        for f, o in zip(planners, outcomes, strict=True)
        if not o[1].fits(f.cluster, f.capacity)
    ]
    return {
        "name": spec.name,
        "steps": spec.steps,
        "tokens": spec.steps * tokens_per_step(spec.data, shapes.stage),
        "parameters": parameters,
        "active_parameters": active,
        "trainable_parameters": shapes.stage.trainable_parameters,
        **figures[0],
        "estimated_device_bytes": planners[0].estimate(chosen).device,
        "fits": all(size["fits"] for size in figures),
        "sizes": figures,
        "remedies": remedies(*failing[0], by_target) if failing else [],
        "mesh": describe_mesh(shapes, planner.cluster),
    }


def _choose_settings(
    planner: MemoryPlanner, spec: StageSpec, compiler: OfflineCompiler | None
) -> tuple[StageSpec, MemoryEstimate]:
    """As a run would: under `auto` it falls back while the compiled step is too large."""
    for attempt in planner.attempts(spec):
        footprint = planner.estimate(attempt)
        if compiler:
            footprint = compiler.compiled(footprint, attempt, planner.slices)
        if not compiler or footprint.fits(planner.cluster, planner.capacity):
            break
    return attempt, footprint


def _figures(
    planner: MemoryPlanner, spec: StageSpec, footprint: MemoryEstimate, job: Job
) -> dict[str, Any]:
    every, host = job.checkpoint.snapshot_every_steps, footprint.host(planner.cluster)
    abstract = planner.abstract_stage(spec)
    snapshots = snapshot_bytes(abstract, planner.cluster) if every else 0
    no_room = why_no_room(snapshots, host, planner.capacity.host) if every else None
    snapshots = 0 if no_room and every == "auto" else snapshots
    return {
        "slices": planner.slices,
        "memory": str(spec.memory),
        "microbatch_size": planner.layout(spec).microbatch_size,
        "device_bytes": footprint.device,
        "host_bytes": host + snapshots,
        "snapshot_bytes": snapshots,
        "no_room_for_snapshots": no_room,
        "bytes": asdict(footprint),
        **_time_figures(step_time(abstract, estimate(abstract), planner.cluster), spec, planner),
        "fits": footprint.fits(planner.cluster, planner.capacity) and not (no_room and snapshots),
    }


def _snapshot_notices(job: Job, stages: list[dict[str, Any]]) -> Iterator[str]:
    is_auto = job.checkpoint.snapshot_every_steps == "auto"
    verdict = "are off" if is_auto else "do not fit, so set checkpoint.snapshot_every_steps=null"
    for stage in stages:
        if reason := next(filter(None, (s["no_room_for_snapshots"] for s in stage["sizes"])), None):
            yield f"the snapshots of stage {stage['name']} {verdict}: {reason}"
