"""What a job may say. The keys' docstrings become the JSON Schema and the manual's reference."""

import re
import unicodedata
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Self

import pydantic
from pydantic import (
    Field,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from shoal.job.cluster import Cluster, StageCluster, as_range
from shoal.job.data import Data
from shoal.job.memory import Memory
from shoal.job.mesh import Mesh
from shoal.job.optimizer import Optimizer, OptimizerDefaults
from shoal.job.overrides import beyond, merged
from shoal.job.path_keys import anchored, is_url
from shoal.job.section import Section, explained, problem
from shoal.storage.bucket import SCHEMES
from shoal.storage.paths import as_path

Steps = Annotated[int, Field(gt=0, lt=2**31)]


def _printable(name: str) -> str:
    if not name.strip() or any(unicodedata.category(letter) in ("Cc", "Cs") for letter in name):
        raise ValueError("should be one line of printable text")
    return name


Name = Annotated[str, Field(max_length=200), pydantic.AfterValidator(_printable)]


class Checkpoint(Section):
    every_steps: PositiveInt = 100
    """Also at each stage's end, and before a stop or a resize."""
    every_seconds: PositiveFloat | None = None
    """Also save when this long has passed since the last save, or since training began again."""
    keep: PositiveInt = 3
    """The newest ones. Each stage's final checkpoint is always kept."""
    keep_every: PositiveInt | None = None
    """Also save and keep the multiples of this step."""


class StartFrom(Section):
    renamed = {"run_dir": "run"}  # noqa: RUF012

    run: Annotated[str, Field(min_length=1)]
    """The directory of the run to [go back](recovery.md#going-back) to."""
    step: PositiveInt | None = None
    """One that it has kept. Default: its newest."""


class Tracking(Section):
    uri: str | None = None
    """An MLflow server or database. Default: `MLFLOW_TRACKING_URI`, else `mlflow.db` beside
    `run_dir`, or in `runs/` for a bucket."""
    experiment: Name = "shoal"
    """MLflow's name for it."""
    trace_steps: tuple[Steps, Steps] | None = None
    """A step or `[first, last]` to [record with JAX's
    profiler](speed.md#utilisation-and-traces)."""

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


class StageConfig(Section):
    """One stage, with all that it inherits from the job's top level filled in."""

    name: Name
    """Unique in the job."""
    steps: Steps
    """Optimizer steps."""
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
    """Names the MLflow run. Default: the file's name."""
    trainer: str = "moe"
    """Or `embedding`, or [your own](own-model.md) as `my_package.module:MyTrainer`."""
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    """For initial weights and the order of the data."""
    run_dir: str = ""
    """A folder that every host mounts, or one [in a bucket](buckets.md). Default: `runs/<name>`."""
    model: dict[str, Any] = Field(default_factory=dict)
    """The trainer's own keys; see [MoE trainer](moe.md) and [Sparse embeddings](embedding.md)."""
    data: Data = Data()
    """What is read, and in what batches."""
    trainable_parameters_mask: Mask | None = None
    """Regular expressions, searched for in the parameters' names. Default: all train."""
    optimizer: OptimizerDefaults = OptimizerDefaults()
    """AdamW and its schedule."""
    objective: dict[str, Any] = Field(default_factory=dict)
    """The trainer's own keys, which a stage may change."""
    cluster: Cluster = Cluster()
    """The machines. A stage may change `slices`."""
    mesh: Mesh = Mesh()
    """How a slice's devices share the work."""
    memory: Memory = Memory()
    """What is recomputed and offloaded."""
    checkpoint: Checkpoint = Checkpoint()
    """When to save, and what to keep."""
    tracking: Tracking = Tracking()
    """MLflow and the profiler."""
    start_from: StartFrom | None = None
    """Begin at a kept step of another run."""
    skip_batches: tuple[tuple[Steps, Steps], ...] = ()
    """`[first, last]`, or a list of such ranges of steps."""
    stages: Annotated[list[StageConfig], Field(min_length=1)]
    """A list, run in order."""

    def __init__(self, /, **keys: Any) -> None:
        keys = _plain(keys)
        if not keys.get("run_dir"):
            keys["run_dir"] = f"runs/{_folder_name(keys.get('name'))}"
        with explained():
            super().__init__(**_inherited(anchored(keys, Path.cwd())))

    @field_validator("run_dir")
    @classmethod
    def _check_run_dir(cls, run_dir: str) -> str:
        if is_url(run_dir) and not run_dir.startswith(SCHEMES):
            raise ValueError(f"should be a folder, or begin with {' or '.join(SCHEMES)}")
        return str(as_path(run_dir))

    @field_validator("skip_batches", mode="before")
    @classmethod
    def _as_ranges(cls, given: Any) -> Any:
        listed = given if isinstance(given, list) else [given]
        ranges = listed if all(isinstance(item, list) for item in listed) else [listed]
        if given is not None and not all(len(steps) == 2 for steps in ranges):
            raise ValueError("should be a first and a last step, as in [120, 140], or several such")
        return () if given is None else ranges

    @model_validator(mode="after")
    def _check_ranges(self) -> Self:
        total, traced = sum(stage.steps for stage in self.stages), self.tracking.trace_steps
        ranges = [("skip_batches", steps) for steps in self.skip_batches]
        for key, (first, last) in ranges + ([("tracking.trace_steps", traced)] if traced else []):
            if first > min(last, total):
                remedy = f"the first step should be at most the last, and at most the job's {total}"
                raise problem(key, [first, last], remedy)
        return self

    @field_validator("stages")
    @classmethod
    def _check_names(cls, stages: list[StageConfig]) -> list[StageConfig]:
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
