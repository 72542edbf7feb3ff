"""What a job may say. docs/job-file.md describes every key."""

import math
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

from shoal.job.cluster import Cluster, StageCluster, as_range
from shoal.job.memory import Memory
from shoal.job.paths import anchored, is_url
from shoal.job.section import Section, explained, problem
from shoal.job.tree import beyond, merged

Fraction = Annotated[float, Field(ge=0, le=1)]
Decay = Annotated[float, Field(ge=0, lt=1)]
Steps = Annotated[int, Field(gt=0, lt=2**31)]
FloatType = Literal["float32", "bfloat16"]
Paths = str | tuple[str, ...]


def _printable(name: str) -> str:
    if not name.strip() or any(unicodedata.category(letter) in ("Cc", "Cs") for letter in name):
        raise ValueError("should be one line of printable text")
    return name


Name = Annotated[str, Field(max_length=200), pydantic.AfterValidator(_printable)]


class Ingredient(Section):
    """One source of a mixture."""

    path: Paths
    weight: PositiveFloat = 1.0

    @field_validator("path", mode="before")
    @classmethod
    def _check_path(cls, path: Any) -> Any:
        return _checked_paths(path)


Sources = Paths | tuple[Ingredient, ...]


def _checked_paths(given: Any) -> Any:
    paths = given if isinstance(given, list | tuple) else [given]
    if not (paths and all(isinstance(path, str) and path for path in paths)):
        raise ValueError("should be a path, a glob, a sample: name or a list of paths")
    return given


_MIXTURE = pydantic.TypeAdapter(tuple[Ingredient, ...])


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
        if isinstance(source, list | tuple) and any(isinstance(s, Mapping) for s in source):
            return _MIXTURE.validate_python(source)
        return None if source is None else _checked_paths(source)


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


# From the slowest links to the fastest.
AXES = ("data", "pipeline", "fsdp", "expert", "context", "tensor_transpose", "tensor")
ExpertAxis = Literal["data", "fsdp", "expert", "context", "tensor_transpose", "tensor"]


class Mesh(Section):
    data: int = 1
    pipeline: int = 1
    fsdp: int = -1
    expert: int = 1
    context: int = 1
    tensor: int = 1
    tensor_transpose: int = 1
    across_slices: Literal["data", "fsdp"] = "data"
    expert_axes: tuple[ExpertAxis, ...] = ("expert",)
    use_ring_of_experts: bool = False

    def sizes(self, devices: int) -> dict[str, int]:
        """Of each axis, in a slice of so many devices."""
        given = {axis: getattr(self, axis) for axis in AXES}
        taken = abs(math.prod(given.values()))
        left = 1 if devices % taken else devices // taken
        return {axis: left if size == -1 else size for axis, size in given.items()}

    @field_validator(*AXES)
    @classmethod
    def _check_size(cls, size: int) -> int:
        if not (size == -1 or 1 <= size <= 10**8):
            raise ValueError("should be a number of devices, or -1 for those that are left")
        return size

    @field_validator("expert_axes", mode="before")
    @classmethod
    def _as_axes(cls, given: Any) -> Any:
        if isinstance(given, list | tuple) and {*map(given.count, given)} != {1}:
            raise ValueError("should name one axis or more, each once")
        return [given] if isinstance(given, str) else given

    @model_validator(mode="after")
    def _check_free_axes(self) -> Self:
        if len(free := [axis for axis in AXES if getattr(self, axis) == -1]) > 1:
            remedy = f"only one axis can be -1, and {' and '.join(free)} are; give the others sizes"
            raise problem(free[0], -1, remedy)
        return self


class Checkpoint(Section):
    every_steps: PositiveInt = 100
    every_seconds: PositiveFloat | None = None
    keep: PositiveInt = 3
    keep_every: PositiveInt | None = None


class StartFrom(Section):
    renamed = {"run_dir": "run"}  # noqa: RUF012

    run: Annotated[str, Field(min_length=1)]
    step: PositiveInt | None = None  # its newest checkpoint


class Tracking(Section):
    uri: str | None = None
    experiment: Name = "shoal"
    trace_steps: tuple[Steps, Steps] | None = None

    @field_validator("trace_steps", mode="before")
    @classmethod
    def _as_range(cls, given: Any) -> Any:
        steps = list(given) if isinstance(given, list | tuple) else [given]
        if len(steps) not in (1, 2):
            raise ValueError("should be a step, or a first and a last step, as in [10, 12]")
        return None if given is None else (steps[0], steps[-1])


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
    steps: Steps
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
    start_from: StartFrom | None = None
    skip_batches: tuple[tuple[Steps, Steps], ...] = ()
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

    @field_validator("skip_batches", mode="before")
    @classmethod
    def _as_ranges(cls, given: Any) -> Any:
        listed = given if isinstance(given, list) else [given]
        ranges = listed if all(isinstance(item, list) for item in listed) else [listed]
        if given is not None and not all(len(steps) == 2 for steps in ranges):
            raise ValueError("should be a first and a last step, as in [120, 140], or several such")
        return () if given is None else ranges

    @model_validator(mode="after")
    def _check_skips(self) -> Self:
        total = sum(stage.steps for stage in self.stages)
        for first, last in self.skip_batches:
            if first > min(last, total):
                remedy = f"the first step should be at most the last, and at most the job's {total}"
                raise problem("skip_batches", [first, last], remedy)
        return self

    @model_validator(mode="after")
    def _check_trace(self) -> Self:
        total = sum(stage.steps for stage in self.stages)
        if (steps := self.tracking.trace_steps) and steps[0] > min(steps[1], total):
            remedy = f"the first step should be at most the last, and at most the job's {total}"
            raise problem("tracking.trace_steps", list(steps), remedy)
        return self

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
        heritage["cluster"] = {"slices": as_range(cluster["slices"])}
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
