"""A step's time from its FLOPs, memory traffic and communication, at the published rates."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from shoal.compilation.abstract_stage import AbstractStage
from shoal.job.cluster import Cluster
from shoal.parallel.layout import Axes, Layout
from shoal.planning.estimate import MemoryEstimate
from shoal.planning.hardware import type_of
from shoal.planning.rates import RATES, Rates
from shoal.trainer import Collective, CountsFlops, EstimatesTime, StepWork, Work

_GIGA, _TERA = 1e9, 1e12


@dataclass(frozen=True)
class StepTime:
    parts: dict[str, float]  # seconds, by what they are spent on
    mfu: float | None

    @property
    def seconds(self) -> float:
        return sum(self.parts.values())


def rates_of(cluster: Cluster) -> Rates | None:
    """Of other devices only `cluster.device_tflops` is known, so their transfers take no time."""
    rates = RATES.get(type_of(cluster))
    if not (tflops := cluster.device_tflops):
        return rates
    unknown = Rates(tflops, tflops, math.inf, math.inf, math.inf, math.inf)
    return (rates or unknown)._replace(bfloat16_tflops=tflops)


def step_time(abstract: AbstractStage, memory: MemoryEstimate, cluster: Cluster) -> StepTime | None:
    """Returns None if the device's rates or the stage's work are not known."""
    stage, layout, rates = abstract.stage, abstract.layout, rates_of(cluster)
    flops = stage.flops_per_step / layout.devices if isinstance(stage, CountsFlops) else None
    if rates and isinstance(stage, EstimatesTime):
        step = stage.step_work()
    elif rates and flops:
        step = StepWork([Work("model", flops, 0)])
    else:
        return None

    # The optimizer reads the gradients, and reads and writes its state and the weights that train.
    state = memory.optimizer_state + memory.host_optimizer_state
    update = Work("optimizer", 0, 2 * state + 3 * memory.gradients)
    peak = (rates.float32_tflops if step.in_float32 else rates.bfloat16_tflops) * _TERA
    parts: dict[str, float] = defaultdict(float)
    for work in (*step.work, update):
        parts[work.name] += work.flops / peak + work.memory_bytes / _GIGA / rates.memory
    for collective in step.collectives:
        parts[f"sending {collective.name}"] += _seconds(collective, layout, cluster, rates)
    offloaded = memory.host_optimizer_state + layout.microbatches * memory.host_activations
    parts["offloading"] = 2 * offloaded / _GIGA / rates.host

    mfu = flops and flops / (rates.bfloat16_tflops * _TERA) / sum(parts.values())
    return StepTime({name: seconds for name, seconds in parts.items() if seconds}, mfu)


def assumptions(cluster: Cluster) -> Iterator[str]:
    if not (rates := rates_of(cluster)):
        yield "Times need --target, a known cluster.type, or cluster.device_tflops."
        return
    if math.isinf(rates.memory):
        yield f"A device runs at {rates.bfloat16_tflops:g} TFLOP/s, and moving data takes no time."
        return
    domain = "slice" if cluster.accelerator == "tpu" else "host"
    yield (
        f"A device runs at its published {rates.bfloat16_tflops:g} TFLOP/s in bfloat16 and "
        f"{rates.float32_tflops:g} in float32, and reads its memory at {rates.memory:g} GB/s."
    )
    yield (
        f"It sends {rates.interconnect:g} GB/s within a {domain}, {rates.network:g} GB/s between "
        f"{domain}s, and {rates.host:g} GB/s to host memory, with no latency."
    )
    yield (
        "Nothing overlaps, the experts' load is even, and each sequence is one document. "
        "Only training steps are counted."
    )


def _seconds(collective: Collective, layout: Layout, cluster: Cluster, rates: Rates) -> float:
    size, near = layout.devices_along(collective.axes), _near(collective.axes, layout, cluster)
    if collective.all_to_all:
        within, between = (near - 1) / size, 1 - near / size
    else:  # each shard enters a host or slice once, and spreads within it
        within, between = (near - 1) / near, (size / near - 1) / size
    return collective.bytes / _GIGA * (within / rates.interconnect + between / rates.network)


def _near(axes: Axes, layout: Layout, cluster: Cluster) -> int:
    """Counts the devices of a group that share the fast interconnect."""
    is_tpu = cluster.accelerator == "tpu"
    left, near = layout.devices // layout.slices if is_tpu else cluster.devices_per_host, 1
    for axis, size in reversed(layout.sizes.items()):
        inside = math.gcd(size, left)
        near, left = near * (inside if axis in axes else 1), left // inside
        if inside < size:
            break
    return near
