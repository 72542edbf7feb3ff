"""What a job may say. docs/job-file.md describes every key."""

import re
import unicodedata
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from shoal.job.paths import anchored, is_url
from shoal.job.section import Section, explained, problem
from shoal.job.tree import beyond, merged

Fraction = Annotated[float, Field(ge=0, le=1)]
Decay = Annotated[float, Field(ge=0, lt=1)]
FloatType = Literal["float32", "bfloat16"]
Sources = str | tuple[str, ...]


def _printable(name: str) -> str:
    if not name.strip() or any(unicodedata.category(letter) in ("Cc", "Cs") for letter in name):
        raise ValueError("should be one line of printable text")
    return name


Name = Annotated[str, Field(max_length=200), pydantic.AfterValidator(_printable)]


class Data(Section):
    train: Sources | None = None
    eval: float | Sources | None = None
    eval_every_steps: PositiveInt = 100
    eval_batches: PositiveInt = 8
    limit: PositiveInt | None = None
    tokenizer: str | None = None
    end_token: NonNegativeInt | None = None
    seq_len: PositiveInt = 512
    batch_size: PositiveInt = 16
    microbatch_size: PositiveInt | None = None
    shuffle: bool = True

    @field_validator("train", "eval", mode="before")
    @classmethod
    def _check_source(cls, source: Any, info: pydantic.ValidationInfo) -> Any:
        if info.field_name == "eval" and isinstance(source, int | float):
            if not 0 < source < 1:
                raise ValueError("a held-out fraction lies between 0 and 1, such as 0.02")
            return source
        paths = source if isinstance(source, list | tuple) else [source]
        if any(isinstance(path, Mapping) for path in paths):
            raise ValueError("this version has no weighted mixtures; list plain paths")
        if source is not None and not (paths and all(isinstance(p, str) and p for p in paths)):
            raise ValueError("should be a path, a glob, a sample: name or a list of paths")
        return source


class OptimizerDefaults(Section):
    renamed = {"learning_rate": "lr"}  # noqa: RUF012

    name: Literal["adamw"] = "adamw"
    lr: NonNegativeFloat | None = None
    schedule: Literal["constant", "cosine", "linear", "wsd"] = "constant"
    warmup_steps: NonNegativeInt = 0
    decay_steps: PositiveInt | None = None
    decay_fraction: Annotated[float, Field(gt=0, le=1)] = 0.2
    final_lr_fraction: Fraction = 0.0
    b1: Decay = 0.9
    b2: Decay = 0.95
    eps: PositiveFloat = 1e-8
    weight_decay: NonNegativeFloat = 0.1
    clip_norm: PositiveFloat | None = 1.0
    moment_dtype: FloatType = "float32"
    reset: bool = False

    @field_validator("schedule", mode="before")
    @classmethod
    def _abbreviate(cls, name: Any) -> Any:
        return "wsd" if name in ("warmup-stable-decay", "warmup_stable_decay") else name


class Optimizer(OptimizerDefaults):
    lr: NonNegativeFloat


def _as_range(slices: Any) -> Any:
    return {"min": slices, "max": slices} if isinstance(slices, int | float) else slices


class Slices(Section):
    min: PositiveInt = 1
    max: PositiveInt = 1

    @model_validator(mode="before")
    @classmethod
    def _from_number(cls, given: Any) -> Any:
        given = _as_range(given)
        return {"max": given.get("min", 1), **given} if isinstance(given, Mapping) else given

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.max < self.min:
            raise problem("max", self.max, f"should be at least min, which is {self.min}")
        return self


class StageCluster(Section):
    slices: Slices = Slices()


class Cluster(StageCluster):
    accelerator: Literal["cpu", "gpu", "tpu"] = "cpu"
    type: str | None = None
    topology: str | None = None
    hosts_per_slice: PositiveInt = 1
    devices_per_host: PositiveInt = 1
    hang_timeout_s: PositiveFloat | None = None
    max_failures: NonNegativeInt = 2
    max_preemptions: NonNegativeInt = 10

    @model_validator(mode="after")
    def _check_hardware(self) -> Self:
        if self.type and self.accelerator == "cpu":
            raise problem("type", self.type, "needs cluster.accelerator: gpu or tpu")
        if self.topology:
            raise problem("topology", self.topology, "this version cannot place by topology")
        return self


class Mesh(Section):
    data: int = 1
    pipeline: int = 1
    fsdp: int = -1
    expert: int = 1
    context: int = 1
    tensor: int = 1
    tensor_transpose: int = 1
    across_slices: Literal["data", "fsdp"] = "data"
    expert_axes: tuple[str, ...] = ("expert",)
    use_ring_of_experts: bool = False

    @field_validator("data", "fsdp", "expert")
    @classmethod
    def _check_size(cls, size: int) -> int:
        if size < 1 and size != -1:
            raise ValueError("should be a number of devices, or -1 for those that are left")
        return size

    @field_validator(
        "pipeline", "context", "tensor", "tensor_transpose", "expert_axes", "use_ring_of_experts"
    )
    @classmethod
    def _only_default(cls, value: Any, info: pydantic.ValidationInfo) -> Any:
        if value != cls.model_fields[str(info.field_name)].default:
            raise ValueError("this version shards over data, fsdp and expert only; remove the key")
        return value


class Memory(Section):
    mode: Literal["minimal"] = "minimal"


class Checkpoint(Section):
    every_steps: PositiveInt = 100
    keep: PositiveInt = 3
    keep_every: PositiveInt | None = None


class Tracking(Section):
    uri: str | None = None
    experiment: Name = "shoal"


def _check_pattern(pattern: str) -> str:
    try:
        re.compile(pattern)
    except re.error as error:
        raise ValueError(f"not a regular expression ({error}); write .* for any text") from None
    return pattern


Mask = Annotated[
    tuple[Annotated[str, pydantic.AfterValidator(_check_pattern)], ...],
    pydantic.BeforeValidator(lambda given: [given] if isinstance(given, str) else given),
]


class Stage(Section):
    """One stage, with all that it inherits from the job's top level filled in."""

    name: Name
    steps: Annotated[int, Field(gt=0, lt=2**31)]
    trainable_parameters_mask: Mask | None = None
    optimizer: Optimizer
    objective: dict[str, Any] = Field(default_factory=dict)
    data: Data = Data()
    mesh: Mesh = Mesh()
    memory: Memory = Memory()
    cluster: StageCluster = StageCluster()


class Job(Section):
    """A whole run. Relative paths given here are relative to the current directory."""

    name: Name
    trainer: str = "moe"
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    run_dir: str = ""
    model: dict[str, Any] = Field(default_factory=dict)
    data: Data = Data()
    trainable_parameters_mask: Mask | None = None
    optimizer: OptimizerDefaults = OptimizerDefaults()
    objective: dict[str, Any] = Field(default_factory=dict)
    cluster: Cluster = Cluster()
    mesh: Mesh = Mesh()
    memory: Memory = Memory()
    checkpoint: Checkpoint = Checkpoint()
    tracking: Tracking = Tracking()
    stages: Annotated[list[Stage], Field(min_length=1)]

    def __init__(self, /, **keys: Any) -> None:
        keys = _plain(keys)
        if not keys.get("run_dir"):
            keys["run_dir"] = f"runs/{_folder_name(keys.get('name'))}"
        with explained():
            super().__init__(**_inherited(anchored(keys, Path.cwd())))

    @field_validator("run_dir")
    @classmethod
    def _check_run_dir(cls, run_dir: str) -> str:
        if is_url(run_dir):
            raise ValueError("this version needs a folder that every host has mounted")
        return run_dir

    @field_validator("stages")
    @classmethod
    def _check_names(cls, stages: list[Stage]) -> list[Stage]:
        names = [stage.name for stage in stages]
        for index, name in enumerate(names):
            if name in names[:index]:
                raise problem(f"{index}.name", name, "an earlier stage has this name; rename one")
        return stages

    @pydantic.model_serializer(mode="wrap")
    def _without_inherited(self, dump: pydantic.SerializerFunctionWrapHandler) -> dict[str, Any]:
        """So that a change to a dumped job's top level still reaches its stages."""
        job = dump(self)
        if "stages" in job:
            job["stages"] = [beyond(_heritage(job), stage) for stage in job["stages"]]
        return job


def _heritage(job: dict[str, Any]) -> dict[str, Any]:
    shared = ("trainable_parameters_mask", "optimizer", "objective", "data", "mesh", "memory")
    heritage: dict[str, Any] = {"optimizer": {}} | {key: job[key] for key in shared if key in job}
    if isinstance(cluster := job.get("cluster"), dict) and "slices" in cluster:
        heritage["cluster"] = {"slices": _as_range(cluster["slices"])}
    return heritage


def _inherited(job: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(stages := job.get("stages"), list):
        return job
    return job | {"stages": [merged(_heritage(job), stage) for stage in stages]}


def _plain(value: Any) -> Any:
    """Sections, paths and tuples that a program passes, as a job file would hold them."""
    match value:
        case pydantic.BaseModel():
            return _plain(value.model_dump(exclude_unset=True))
        case Mapping():
            return {key: _plain(item) for key, item in value.items()}
        case list() | tuple():
            return [_plain(item) for item in value]
        case Path():
            return str(value)
    return value


def _folder_name(name: Any) -> str:
    return re.sub(r"[/\\]|^\.+$", "_", str(name))
