"""Refuses a job that a private cluster could never hold, since all its hosts share this machine.

The figures are lower bounds, so that no job that could run is refused.
"""

import resource
import sys
from collections.abc import Iterable, Mapping, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

from shoal.errors import JobError
from shoal.job.schema import Job
from shoal.job.spec import StageSpec
from shoal.planning.hardware import Capacity, machine_bytes
from shoal.trainer import HasBlankExamples, Model, ModelSize, NamesSizes, Trainer
from shoal_dashboards.units import format_bytes

HOST_BYTES = 512 << 20  # an actor, its fork server and a worker, before they hold any array
MAX_VIRTUAL_DEVICES = 2048  # each has a thread, and all must meet in every collective
_ELSEWHERE = "or give a cluster's --address"
_MEMORY_SETTINGS = attrgetter(
    *("data.batch_size", "data.microbatch_size", "data.seq_len", "mesh", "memory", "cluster"),
    *("trainable_parameters_mask", "objective", "optimizer.name", "optimizer.moment_dtype"),
)
_MOST_KEYS = 3
_RUNNER_UP = 4  # a size is named if it is within this factor of the most unusual one


class _Need(NamedTuple):
    """The bytes of one host's arrays."""

    state: int
    temporaries: int = 0


def is_private(address: str | None) -> bool:
    """Tells whether a launch with this checked address would start its own cluster."""
    ray = sys.modules.get("ray")
    return not (address or (ray and ray.is_initialized()))


def check_hosts(job: Job, stages: Iterable[int]) -> None:
    """Checks the numbers of hosts and virtual devices, which needs no trainer."""
    memory = machine_bytes()
    for index in stages:
        hosts = _hosts(job, index)
        if hosts * HOST_BYTES > memory:
            raise JobError(
                f"{_shown(_host_keys(job, index))}: {hosts:,} hosts need at least "
                f"{format_bytes(hosts * HOST_BYTES)} of memory, and this machine has "
                f"{format_bytes(memory)}; ask for fewer, {_ELSEWHERE}"
            )
        devices = hosts * job.cluster.devices_per_host
        if job.cluster.accelerator == "cpu" and devices > MAX_VIRTUAL_DEVICES:
            keys = {"cluster.devices_per_host": job.cluster.devices_per_host}
            raise JobError(
                f"{_shown(keys | _host_keys(job, index))}: that is {devices:,} virtual devices, "
                f"and one machine has at most {MAX_VIRTUAL_DEVICES:,}; ask for fewer, {_ELSEWHERE}"
            )


def check_memory(job: Job, trainer: Trainer, specs: Sequence[StageSpec]) -> None:
    """Checks each stage at its smallest size. Accelerators have their own memory."""
    if job.cluster.accelerator != "cpu" or not specs:
        return
    from shoal.compilation.abstract_stage import model_shapes  # imports JAX

    shapes, memory = model_shapes(trainer), machine_bytes()
    cap = resource.getrlimit(resource.RLIMIT_AS)[0]  # workers inherit it, each for itself
    for spec in _distinct(specs):
        need, hosts = _need(job, trainer, shapes, spec), _hosts(job, spec.index)
        limits = [(hosts, memory, "this machine has")]
        limits += [(1, cap, "ulimit -v allows a process")] * (cap != resource.RLIM_INFINITY)
        for sharing, available, limit in limits:
            if (total := sharing * (HOST_BYTES + sum(need))) > available:
                keys, purpose = _to_blame(job, trainer, spec, need, sharing, available)
                raise JobError(
                    f"{_shown(keys)}: stage {spec.name} needs at least {format_bytes(total)} of "
                    f"memory, mostly for {purpose}, and {limit} {format_bytes(available)}; "
                    f"make the job smaller, {_ELSEWHERE}. `shoal plan` shows what each host needs"
                )


def _distinct(specs: Sequence[StageSpec]) -> Iterable[StageSpec]:
    """Returns the first of the stages that need the same memory, since each estimate traces."""
    first: dict[str, StageSpec] = {}
    for spec in specs:
        first.setdefault(repr(_MEMORY_SETTINGS(spec)), spec)
    return first.values()


def _need(job: Job, trainer: Trainer, shapes: Model, spec: StageSpec) -> _Need:
    from shoal.planning.auto_memory import MemoryPlanner, with_mode  # imports JAX

    if not isinstance(trainer, HasBlankExamples):  # the rest would take its data
        weights = sum(array.size * array.dtype.itemsize for array in shapes.values())
        return _Need(weights // _hosts(job, spec.index))
    slices, devices = spec.cluster.slices.min, job.cluster.devices_per_host
    planner = MemoryPlanner(trainer, shapes, job.cluster, slices, Capacity(None, None))
    found = planner.estimate(with_mode(spec, "maximum", 1) if spec.memory.mode == "auto" else spec)
    state = found.state + found.host_optimizer_state
    return _Need(devices * state, devices * (found.temporaries + found.host_activations))


def _to_blame(
    job: Job, trainer: Trainer, spec: StageSpec, need: _Need, hosts: int, available: int
) -> tuple[dict[str, Any], str]:
    """Returns the keys to change, the most likely first, and what takes the memory."""
    machines = _host_keys(job, spec.index) if hosts > 1 else {}
    if max(need) < HOST_BYTES and machines:
        return machines, "its hosts' processes"
    if need.state >= need.temporaries or hosts * need.state > available:
        replicas = {job.key_of(spec.index, "mesh.data"): spec.mesh.data}
        replicas = replicas if spec.mesh.data != 1 else {}
        if hosts > 1 and spec.cluster.slices.min > 1 and spec.mesh.across_slices == "data":
            replicas[job.key_of(spec.index, "cluster.slices")] = spec.cluster.slices.min
        model = _model_keys(job, trainer) or {"trainer": job.trainer}
        return model | replicas, "weights, gradients and optimizer state"
    names = ("microbatch_size", "batch_size", "seq_len")
    data = {
        job.key_of(spec.index, f"data.{name}"): value
        for name in names
        if (value := getattr(spec.data, name))
        and (name == "batch_size" or name in spec.data.model_fields_set)
    }
    # Each device gathers whole layers, so many devices multiply a model's temporaries.
    each = job.cluster.devices_per_host
    devices = {"cluster.devices_per_host": each} if each > 1 else {}
    model = _model_keys(job, trainer, only_unusual=True)
    return model | data | devices, "batches and activations"


def _model_keys(job: Job, trainer: Trainer, only_unusual: bool = False) -> dict[str, Any]:
    """Returns the sizes that are furthest above their usual values."""
    given = [ModelSize(k, v, 1024) for k, v in job.model.items() if type(v) in (int, float)]
    sizes = trainer.model_sizes() if isinstance(trainer, NamesSizes) else given
    ranked = sorted(((size.value / size.usual, size) for size in sizes), reverse=True)[:_MOST_KEYS]
    least = max(ranked[0][0] / _RUNNER_UP, 2 * only_unusual) if ranked else 0
    keys: dict[str, Any] = {size.key: size.value for ratio, size in ranked if ratio >= least}
    if keys and job.model.get("pretrained") and ranked[0][1].key.split(".")[0] not in job.model:
        keys = {"pretrained": job.model["pretrained"]} | keys
    return {f"model.{key}": value for key, value in keys.items()}


def _hosts(job: Job, stage: int) -> int:
    return job.stages[stage].cluster.slices.min * job.cluster.hosts_per_slice


def _host_keys(job: Job, stage: int) -> dict[str, Any]:
    cluster, slices = job.cluster, job.stages[stage].cluster.slices
    key = job.key_of(stage, "cluster.slices") + ".min" * (slices.min < slices.max)
    keys: dict[str, Any] = {key: slices.min} if slices.min > 1 else {}
    if cluster.topology:
        return keys | {"cluster.topology": cluster.topology}
    if cluster.hosts_per_slice > 1 or cluster.devices_per_host == slices.min == 1:
        keys["cluster.hosts_per_slice"] = cluster.hosts_per_slice
    return keys


def _shown(keys: Mapping[str, Any]) -> str:
    return ", ".join(f"{key} = {value!r}" for key, value in keys.items())
