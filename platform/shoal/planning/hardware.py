"""How much memory each kind of device has, and the clusters that names such as v5p-256 mean."""

import itertools
import math
import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from shoal.errors import JobError
from shoal.job.cluster import Cluster
from shoal.job.section import explained

GIB = 1 << 30


class Chip(NamedTuple):
    accelerator: str
    memory_gib: float  # usable by a program
    host_gb: float | None = None  # for each chip, on Google's machines
    dimensions: int = 0  # of a TPU slice
    named_by: int = 1  # the number in a TPU slice's name counts this many cores a chip


CHIPS = {
    "v4": Chip("tpu", 30.75, 100, 3, 2),
    "v5e": Chip("tpu", 15.75, 48, 2),
    "v5p": Chip("tpu", 95.0, 112, 3, 2),
    "v6e": Chip("tpu", 31.25, 180, 2),
    "l4": Chip("gpu", 22.0),
    "a10g": Chip("gpu", 22.0),
    "l40s": Chip("gpu", 44.4),
    "a100": Chip("gpu", 39.4),
    "a100-40g": Chip("gpu", 39.4),
    "a100-80g": Chip("gpu", 79.1),
    "h100": Chip("gpu", 79.1),
    "h200": Chip("gpu", 139.8),
    "b200": Chip("gpu", 178.3),
}
_GPUS_ON_A_HOST = 8


class Capacity(NamedTuple):
    """The memory of one device and of one host, in bytes, or None where it is not known."""

    device: int | None
    host: int | None


def type_of(cluster: Cluster) -> str:
    return str(cluster.type).lower().replace("v5litepod", "v5e")


def capacity(cluster: Cluster) -> Capacity:
    chip = CHIPS.get(type_of(cluster))
    device = cluster.device_memory_gib or (chip and chip.memory_gib)
    share = cluster.gpu_share if cluster.accelerator == "gpu" else 1
    host = chip and chip.host_gb and chip.host_gb * 1e9 / GIB * cluster.devices_per_host
    host = cluster.host_memory_gib or host
    return Capacity(
        int(device * share * GIB) if device else None, int(host * GIB) if host else None
    )


def machine_bytes() -> int:
    """Returns this machine's memory, or its container's limit if that is less."""
    limits = [psutil.virtual_memory().total]
    for file in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            limits.append(int(Path("/sys/fs/cgroup", file).read_text()))
    return min(limits)


def target_cluster(target: str, devices: int) -> Cluster:
    """Parses `v5p-256`, `v5p-4x4x8`, `2xv6e-64` or `h100-96`. A bare type gets `devices`."""
    kinds = "|".join(sorted([*CHIPS, "v5litepod"], key=len, reverse=True))
    number = r"[1-9]\d{0,4}"
    found = re.fullmatch(
        rf"(?:({number})x)?({kinds})(?:-({number}(?:x{number})*))?", target.lower()
    )
    if not found:
        raise JobError(
            f"target = {target!r}: should be a type and a size, such as v5p-256, v6e-8x16 or "
            f"h100-96; the types are {', '.join(CHIPS)}"
        )
    slices, kind, size = int(found[1] or 1), found[2].replace("v5litepod", "v5e"), found[3] or ""
    chip = CHIPS[kind]
    settings: dict[str, object] = {"accelerator": chip.accelerator, "type": kind, "slices": slices}
    if chip.accelerator == "gpu":
        count = math.prod(map(int, size.split("x"))) if size else devices
        each = count if count <= _GPUS_ON_A_HOST else math.gcd(count, _GPUS_ON_A_HOST)
        settings |= {"hosts_per_slice": count // each, "devices_per_host": each}
    else:
        settings["topology"] = _topology(kind, size or str(devices * chip.named_by), target)
    with explained():
        return Cluster.model_validate(settings)


def name_of(cluster: Cluster) -> str:
    """Returns the cluster's name as a target, such as `v5p-256`."""
    kind, devices = type_of(cluster), cluster.hosts_per_slice * cluster.devices_per_host
    slices = f"{cluster.slices.min}x" * (cluster.slices.min > 1)
    return f"{slices}{kind}-{devices * CHIPS[kind].named_by}"


def _topology(kind: str, size: str, target: str) -> str:
    chip = CHIPS[kind]
    if chip.dimensions == 2:
        shapes = [(2 ** (n // 2), 2 ** ((n + 1) // 2)) for n in (0, *range(2, 9))]
    else:
        cubes = itertools.combinations_with_replacement(range(4, 36, 4), 3)
        shapes = [(2, 2, 1), (2, 2, 2), (2, 2, 4), (2, 4, 4), *sorted(cubes, key=sum)]
    names = {"x".join(map(str, shape)): math.prod(shape) * chip.named_by for shape in shapes}
    for topology, number in names.items():
        if size in (topology, str(number)):
            return topology
    wanted = math.prod(map(int, size.split("x"))) * (chip.named_by if "x" in size else 1)
    nearest = sorted(set(names.values()), key=lambda number: abs(math.log(number / wanted)))[:2]
    others = " and ".join(f"{kind}-{number}" for number in sorted(nearest))
    raise JobError(f"target = {target!r}: there is no {kind}-{size}; the nearest are {others}")
