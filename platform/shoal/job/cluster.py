"""The `cluster` block of a job."""

import math
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from shoal.job.limits import (
    LIMITED,
    MAX_ITEMS,
    CountOrZero,
    Machines,
    NonNegative,
    Positive,
    at_most,
)
from shoal.job.section import Section, problem

# The most chips in a single-host slice. On these types a chip is one JAX device.
_SINGLE_HOST_CHIPS = {"v4": 4, "v5e": 8, "v5litepod": 8, "v5p": 4, "v6e": 8}
_CHIPS_PER_HOST = 4
_SET_BY_RAY = ("CUDA_VISIBLE_DEVICES", "TPU_VISIBLE_CHIPS")
_LONGEST_VARIABLE = 30_000  # characters; Linux starts no process with one of over 128 KiB


def as_range(slices: Any) -> Any:
    return {"min": slices, "max": slices} if isinstance(slices, int | float) else slices


class Slices(Section):
    min: Machines = 1
    """The run waits until it has at least this many slices."""
    max: Machines = 1
    """The run grows up to this many slices. The default is `min`."""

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
    """The number of slices to train on is fixed, as in `2`, or elastic, as in `{min: 1, max: 4}`.
    The default is 1. A slice is a group of hosts that joins and leaves the run as a whole."""


class Cluster(StageCluster):
    accelerator: Literal["cpu", "gpu", "tpu"] = "cpu"
    """The devices to train on are `cpu`, `gpu` or `tpu`; see
    [Clusters](clusters.md#gpu-and-tpu-hosts)."""
    type: str | None = None
    """Hosts must have this Ray accelerator type, such as `h100` or `v5p`. By default any type will
    do."""
    topology: str | None = None
    """The chips of a TPU slice have this shape, such as `4x4x8`. It needs a `type` of `v4`, `v5e`
    (or `v5litepod`), `v5p` or `v6e`, and sets the defaults of `hosts_per_slice` and
    `devices_per_host`."""
    hosts_per_slice: Machines = 1
    """Each slice has this many hosts, and each host runs one JAX process."""
    devices_per_host: Machines = 1
    """Each host uses this many GPUs or TPU chips. On CPU they are virtual devices."""
    spare_slices: Annotated[int, Field(ge=0, le=MAX_ITEMS), at_most(MAX_ITEMS)] = 0
    """The run keeps this many more slices reserved and warm, to step in for any that it loses."""
    device_tflops: Positive | None = None
    """The [`mfu` metric](speed.md#utilisation-and-traces) takes this as one device's peak TFLOP/s.
    The default is the vendor's bfloat16 figure, or a measurement on CPU."""
    device_memory_gib: Positive | None = None
    """Each device has this many GiB of memory. Set it for a `type` that [`shoal
    plan`](memory.md#will-it-fit) does not know."""
    host_memory_gib: Positive | None = None
    """Each host has this many GiB of memory. Set it for hosts that [`shoal
    plan`](memory.md#will-it-fit) does not know."""
    gpu_allocator: Literal["bfc", "cuda_async"] | None = None
    """JAX allocates GPU memory with `bfc`, its own allocator and the default, or with `cuda_async`,
    which is CUDA's."""
    gpu_memory_fraction: Annotated[float, Field(gt=0, lt=1)] | None = None
    """JAX preallocates this fraction of each GPU's memory. The default is 0.9."""
    env: Annotated[dict[str, str], LIMITED] = Field(default_factory=dict)
    """The workers get [these environment variables](clusters.md#settings-for-xla-nccl-and-libtpu),
    as in `{NCCL_DEBUG: WARN}`."""
    compiler_options: Annotated[dict[str, bool | int | float | str], LIMITED] = Field(
        default_factory=dict
    )
    """XLA compiles the job's programs with these options, which override Shoal's own, as in
    `{xla_gpu_enable_latency_hiding_scheduler: true}`."""
    hang_timeout_s: Positive | None = None
    """The workers restart after this many seconds without progress. The default is ten step times,
    and at least 60; see [Recovery](recovery.md#hangs)."""
    notice_s: NonNegative = 30.0
    """After a preemption notice, the run avoids that slice for this many seconds if it can do
    without it."""
    max_failures: CountOrZero = 2
    """The run survives this many errors, crashes and hangs in a row. The count restarts whenever
    training passes its furthest step so far."""
    max_preemptions: CountOrZero = 10
    """The run survives this many killed workers and lost hosts in a row. The count restarts
    whenever training passes its furthest step so far."""

    @model_validator(mode="before")
    @classmethod
    def _size_from_topology(cls, given: Any) -> Any:
        if not isinstance(given, Mapping) or (topology := given.get("topology")) is None:
            return given
        if not re.fullmatch(r"[1-9]\d{0,2}(x[1-9]\d{0,2}){1,2}", str(topology)):
            raise problem("topology", topology, "should be a TPU slice's chips, such as 4x4x8")
        most = _SINGLE_HOST_CHIPS.get(str(given.get("type")).lower())
        if given.get("accelerator") != "tpu" or most is None:
            types = ", ".join(_SINGLE_HOST_CHIPS)
            remedy = f"needs cluster.accelerator: tpu and a cluster.type of {types}"
            raise problem("topology", topology, remedy)
        chips, hosts = _chips(topology), given.get("hosts_per_slice")
        usual = chips if chips <= most and hosts in (None, 1) else _CHIPS_PER_HOST
        devices = given.get("devices_per_host", usual)
        implied = max(1, chips // devices) if isinstance(devices, int) and devices > 0 else 1
        return {"hosts_per_slice": implied, "devices_per_host": devices, **given}

    @field_validator("env", mode="before")
    @classmethod
    def _check_variables(cls, given: Any) -> Any:
        if not isinstance(given, Mapping):
            return given
        for name, value in given.items():
            if not re.fullmatch(r"[A-Za-z_]\w{0,255}", str(name), re.ASCII):
                raise problem(name, value, "a variable's name has only letters, digits and _")
            if name in _SET_BY_RAY:
                raise problem(name, value, "Ray sets this; use cluster.devices_per_host")
            if "\0" in str(value) or len(str(value)) > _LONGEST_VARIABLE:
                raise problem(
                    name, value, f"should be text of at most {_LONGEST_VARIABLE:,} characters"
                )
        return {k: str(v).lower() if isinstance(v, bool) else v for k, v in given.items()}

    @field_validator("compiler_options", mode="before")
    @classmethod
    def _check_options(cls, given: Any) -> Any:
        for name, value in given.items() if isinstance(given, Mapping) else ():
            if not re.fullmatch(r"\w+", str(name), re.ASCII):
                raise problem(name, value, "write the option's name alone, without dashes")
            if not isinstance(value, bool | int | float | str):
                raise problem(name, value, "should be true, false, a number or text")
        return given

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
        """The fraction of GPU memory that JAX takes. NCCL and CUDA allocate from the rest."""
        return self.gpu_memory_fraction or 0.9

    def describe(self) -> str:
        """Describes one slice, for messages."""
        if self.topology:
            return f"a {self.type} TPU slice of {self.topology}"
        hosts = "one host" if self.hosts_per_slice == 1 else f"{self.hosts_per_slice} hosts"
        kind = self.type or self.accelerator.upper()
        devices = "" if self.accelerator == "cpu" else f" and {self.devices_per_host} {kind}"
        return f"{hosts} with a free CPU{devices}"


def _chips(topology: str) -> int:
    return math.prod(map(int, topology.split("x")))
