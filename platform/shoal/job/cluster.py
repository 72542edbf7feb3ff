"""The `cluster` block of a job."""

import math
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, model_validator

from shoal.job.section import Section, problem

# The most chips on a host that is a slice by itself. On these types a chip is one JAX device.
_LONE_HOST_CHIPS = {"v4": 4, "v5e": 8, "v5litepod": 8, "v5p": 4, "v6e": 8}
_HOST_CHIPS = 4
Count = Annotated[int, Field(gt=0, le=10_000)]


def as_range(slices: Any) -> Any:
    return {"min": slices, "max": slices} if isinstance(slices, int | float) else slices


class Slices(Section):
    min: Count = 1
    """The run waits below this."""
    max: Count = 1
    """It grows up to this. Default: `min`."""

    @model_validator(mode="before")
    @classmethod
    def _from_number(cls, given: Any) -> Any:
        given = as_range(given)
        return {"max": given.get("min", 1), **given} if isinstance(given, Mapping) else given

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.max < self.min:
            raise problem("max", self.max, f"should be at least min, which is {self.min}")
        return self


class StageCluster(Section):
    slices: Slices = Slices()
    """A number, by default 1, or `{min: 1, max: 4}`. A slice comes and goes as a whole."""


class Cluster(StageCluster):
    accelerator: Literal["cpu", "gpu", "tpu"] = "cpu"
    """Or `gpu` or `tpu`; see [Clusters](clusters.md#gpu-and-tpu-hosts)."""
    type: str | None = None
    """Ray's accelerator type, such as `h100` or `v5p`."""
    topology: str | None = None
    """A TPU slice's chips, such as `4x4x8`, for `v4`, `v5e`, `v5p` and `v6e`. Sets the defaults of
    the next two."""
    hosts_per_slice: Count = 1
    """One JAX process each."""
    devices_per_host: Count = 1
    """Virtual devices on CPU."""
    device_tflops: PositiveFloat | None = None
    """One device's peak, for the [`mfu` metric](speed.md#utilisation-and-traces). Default: by its
    kind."""
    device_memory_gib: PositiveFloat | None = None
    """For a type that [the plan](memory.md#will-it-fit) does not know."""
    host_memory_gib: PositiveFloat | None = None
    """Likewise."""
    gpu_allocator: Literal["bfc", "cuda_async"] | None = None
    """`bfc` (default) or `cuda_async`."""
    gpu_memory_fraction: Annotated[float, Field(gt=0, lt=1)] | None = None
    """The share of a GPU that JAX takes at the start. Default: 0.9."""
    hang_timeout_s: PositiveFloat | None = None
    """How long nothing may move; see [Recovery](recovery.md). Default: from the step time."""
    notice_s: NonNegativeFloat = 30.0
    """How long a host is left unused after notice of preemption."""
    max_failures: NonNegativeInt = 2
    """Allowed without getting past the furthest step."""
    max_preemptions: NonNegativeInt = 10
    """Likewise."""

    @model_validator(mode="before")
    @classmethod
    def _size_from_topology(cls, given: Any) -> Any:
        if not isinstance(given, Mapping) or (topology := given.get("topology")) is None:
            return given
        if not re.fullmatch(r"[1-9]\d{0,2}(x[1-9]\d{0,2}){1,2}", str(topology)):
            raise problem("topology", topology, "should be a TPU slice's chips, such as 4x4x8")
        most = _LONE_HOST_CHIPS.get(str(given.get("type")).lower())
        if given.get("accelerator") != "tpu" or most is None:
            needs = f"cluster.accelerator: tpu and a cluster.type of {', '.join(_LONE_HOST_CHIPS)}"
            raise problem("topology", topology, f"needs {needs}")
        chips, hosts = _chips(topology), given.get("hosts_per_slice")
        usual = chips if chips <= most and hosts in (None, 1) else _HOST_CHIPS
        devices = given.get("devices_per_host", usual)
        implied = max(1, chips // devices) if isinstance(devices, int) and devices > 0 else 1
        return {"hosts_per_slice": implied, "devices_per_host": devices, **given}

    @model_validator(mode="after")
    def _check_hardware(self) -> Self:
        hosts, devices = self.hosts_per_slice, self.devices_per_host
        if self.type and self.accelerator == "cpu":
            raise problem("type", self.type, "needs cluster.accelerator: gpu or tpu")
        for key in ("gpu_allocator", "gpu_memory_fraction"):
            if (value := getattr(self, key)) and self.accelerator != "gpu":
                raise problem(key, value, "needs cluster.accelerator: gpu")
        if self.accelerator == "tpu" and devices not in (1, 2, 4, 8):
            raise problem("devices_per_host", devices, "Ray gives out 1, 2, 4 or 8 TPU chips")
        if self.topology and hosts * devices != _chips(self.topology):
            remedy = f"that is not {hosts} hosts of {devices} chips; let it set both numbers"
            raise problem("topology", self.topology, remedy)
        if self.accelerator == "tpu" and hosts > 1 and not self.topology:
            remedy = "the hosts of a TPU slice are found by cluster.type and topology; give those"
            raise problem("hosts_per_slice", hosts, remedy)
        return self

    @property
    def gpu_share(self) -> float:
        """Of a GPU's memory, for JAX. NCCL's buffers and CUDA's own come out of the rest."""
        return self.gpu_memory_fraction or 0.9

    def describe(self) -> str:
        """One slice, in words."""
        if self.topology:
            return f"a {self.type} TPU slice of {self.topology}"
        hosts = "one host" if self.hosts_per_slice == 1 else f"{self.hosts_per_slice} hosts"
        kind = self.type or self.accelerator.upper()
        devices = "" if self.accelerator == "cpu" else f" and {self.devices_per_host} {kind}"
        return f"{hosts} with a free CPU{devices}"


def _chips(topology: str) -> int:
    return math.prod(map(int, topology.split("x")))
