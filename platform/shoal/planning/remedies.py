"""Changes that would help a stage that does not fit, each tried by estimate."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from shoal.errors import JobError
from shoal.job.memory import MODES
from shoal.job.overrides import with_value
from shoal.job.section import explained
from shoal.job.spec import StageSpec
from shoal.parallel.validate import check_mesh
from shoal.planning.auto_memory import MemoryPlanner
from shoal.planning.estimate import MemoryEstimate
from shoal.planning.hardware import CHIPS, capacity, name_of, target_cluster, type_of
from shoal.trainer import divisions_of

Changes = dict[str, Any]  # by key, within the stage or `cluster`
_MOST_SHOWN = 4


def remedies(
    planner: MemoryPlanner, spec: StageSpec, found: MemoryEstimate, by_target: bool
) -> list[dict[str, Any]]:
    """Returns the changes that would make it fit, and if those are few, the most helpful."""
    beyond_estimate = found.device - planner.estimate(spec).device
    host_is_full = not found.fits(planner.cluster, planner.capacity._replace(device=None))

    def tried(changes: Changes) -> dict[str, Any] | None:
        try:
            changed, changed_spec = _applied(planner, spec, changes)
            after = changed.estimate(changed_spec)
        except JobError:
            return None
        after = replace(after, temporaries=max(0, after.temporaries + beyond_estimate))
        fits, host = after.fits(changed.cluster, changed.capacity), after.host(changed.cluster)
        share = host / found.host(planner.cluster) if host_is_full else after.device / found.device
        words = [_override(spec, *change) for change in changes.items()]
        if by_target and changed.cluster != planner.cluster:  # which would drop such an override
            words[0] = f"--target={name_of(changed.cluster)}"
        remedy = {"overrides": words, "device_bytes": after.device, "host_bytes": host}
        return remedy | {"fits": fits} if fits or share < 0.98 else None

    chosen: list[dict[str, Any]] = []
    for group in _candidates(planner, spec):
        best = None
        for best in filter(None, map(tried, group)):  # from the mildest on
            if best["fits"]:
                break
        chosen += [best] if best else []
    chosen.sort(key=lambda remedy: 0 if remedy["fits"] else remedy["device_bytes"])
    return chosen[:_MOST_SHOWN]


def _candidates(planner: MemoryPlanner, spec: StageSpec) -> Iterator[list[Changes]]:
    layout, cluster = planner.layout(spec), planner.cluster
    smallest_microbatch: Changes = {"data.microbatch_size": 1} if layout.microbatch_size > 1 else {}
    modes: list[Changes] = [{"memory.mode": mode} for mode in MODES if mode != spec.memory.mode]
    yield [*modes, *(mode | smallest_microbatch for mode in modes if smallest_microbatch)]
    if smallest_microbatch:
        size = layout.microbatch_size
        yield [{"data.microbatch_size": size >> n} for n in range(1, size.bit_length())]
    if spec.memory.reshard_after_forward is not True:
        yield [{"memory.reshard_after_forward": True}]
    if planner.slices > 1 and spec.mesh.across_slices == "data":
        yield [{"mesh.across_slices": "fsdp"}]
    if spec.mesh.fsdp == -1:
        yield [{"mesh.data": 1}] * (spec.mesh.data > 1)
        yield [{"mesh.context": layout.size("context") * times} for times in (2, 4, 8)]
    yield [{"optimizer.moment_dtype": "bfloat16"}] * (spec.optimizer.moment_dtype != "bfloat16")

    larger: list[Changes] = []
    for times in (2, 4, 8, 16, 32, 64, 128):
        if cluster.topology:
            with suppress(JobError):
                size = times * layout.devices // layout.slices * CHIPS[type_of(cluster)].named_by
                topology = target_cluster(f"{type_of(cluster)}-{size}", 0).topology
                larger.append({"cluster.topology": topology})
        elif cluster.accelerator != "tpu":
            larger.append({"cluster.hosts_per_slice": times * cluster.hosts_per_slice})
            if -1 not in spec.mesh.model_dump().values():
                larger[-1]["mesh.fsdp"] = times * spec.mesh.fsdp
    lean = {"memory.mode": "aggressive"} | smallest_microbatch
    yield [changes for more in larger for changes in (more, more | lean)]


def _applied(
    planner: MemoryPlanner, spec: StageSpec, changes: Changes
) -> tuple[MemoryPlanner, StageSpec]:
    stage, cluster = spec.model_dump(), planner.cluster.model_dump()
    for key, value in changes.items():
        if key == "cluster.topology":
            del cluster["hosts_per_slice"], cluster["devices_per_host"]
        if key.startswith("cluster."):
            cluster[key.removeprefix("cluster.")] = value
        else:
            stage = with_value(stage, key, value)
    with explained():
        spec, on = StageSpec.model_validate(stage), type(planner.cluster).model_validate(cluster)
    check_mesh(spec.mesh, on, divisions_of(planner.trainer, spec.data), "mesh")
    available = planner.capacity if on.accelerator == "cpu" else capacity(on)
    return replace(planner, cluster=on, capacity=available), spec


def _override(spec: StageSpec, key: str, value: Any) -> str:
    return f"{key if key.startswith('cluster.') else spec.key(key)}={str(value).lower()}"
