"""The job file's schema. The keys' docstrings become editor tooltips and the reference page."""

import re
import unicodedata
from collections.abc import Callable, Mapping
from operator import attrgetter
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import Field, field_validator, model_validator

from shoal.errors import JobError
from shoal.job.cluster import Cluster, StageCluster, as_range
from shoal.job.data import Data
from shoal.job.limits import (
    LIMITED,
    MAX_DEVICES,
    MAX_STAGES,
    MAX_STEPS,
    Count,
    Positive,
    Steps,
    at_most,
    check_extent,
)
from shoal.job.memory import Memory
from shoal.job.mesh import Mesh
from shoal.job.optimizer import Optimizer, OptimizerDefaults
from shoal.job.overrides import diff, merged
from shoal.job.path_keys import anchored, is_url
from shoal.job.section import Section, explained, missing, problem
from shoal.storage.bucket import SCHEMES
from shoal.storage.paths import as_path

LENGTH_KEYS = ("steps", "epochs", "tokens")


def _printable(name: str) -> str:
    if not name.strip() or any(unicodedata.category(letter) in ("Cc", "Cs") for letter in name):
        raise ValueError("should be one line of printable text")
    return name


Name = Annotated[str, Field(max_length=200), pydantic.AfterValidator(_printable)]


class Checkpoint(Section):
    every_steps: Count = 100
    """A checkpoint is saved after every this many steps. One is also saved at the end of each
    stage, and before a stop or a resize."""
    every_seconds: Positive | None = None
    """A checkpoint is also saved once this many seconds have passed since the last one, or since
    the stage or the launch began."""
    keep: Count = 3
    """The run keeps this many of its newest checkpoints. It always keeps the final checkpoint of
    each stage too."""
    keep_every: Count | None = None
    """A checkpoint is saved at every multiple of this step, and is never deleted."""
    snapshot_every_steps: Steps | Literal["auto"] | None = "auto"
    """The hosts keep a [snapshot](recovery.md#snapshots) of the state in their memory after every
    this many steps, and recover from it. `auto` takes as many as cost 1% of the time, and `null`
    takes none."""

    @field_validator("snapshot_every_steps", mode="wrap")
    @classmethod
    def _explain_choices(cls, given: Any, check: Callable[[Any], Any]) -> Any:
        try:
            return check(given)
        except pydantic.ValidationError:
            raise ValueError(
                f"should be auto, null, or from 1 to at most {MAX_STEPS:,} steps"
            ) from None


class StartFrom(Section):
    renamed = {"run_dir": "run"}  # noqa: RUF012

    run: Annotated[str, Field(min_length=1)]
    """The new run starts from a checkpoint in this run directory; see
    [Rollback](recovery.md#rollback)."""
    step: Count | None = None
    """The new run starts from the checkpoint of this step. The default is the newest checkpoint."""


class Tracking(Section):
    uri: str | None = None
    """Metrics go to this MLflow server or database. The default is `MLFLOW_TRACKING_URI`, or else
    `mlflow.db` beside `run_dir` (in `runs/` if `run_dir` is in a bucket)."""
    experiment: Name = "shoal"
    """The run is filed under this MLflow experiment."""
    trace_steps: tuple[Steps, Steps] | None = None
    """[JAX's profiler](speed.md#utilisation-and-traces) records this step, or this range of steps
    as `[first, last]`."""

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
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"not a regular expression ({error}); write .* for any text") from None
    return pattern


Mask = Annotated[
    tuple[Annotated[str, pydantic.AfterValidator(_check_pattern)], ...],
    LIMITED,
    pydantic.BeforeValidator(lambda given: [given] if isinstance(given, str) else given),
]


class StageConfig(Section):
    """One stage, with all that it inherits from the job's top level filled in."""

    name: Name
    """The stage's name must be unique in the job."""
    steps: Steps | None = None
    """The stage trains for this many optimizer steps. It gives one of `steps`, `epochs` and
    `tokens`."""
    epochs: Positive | None = None
    """The stage passes this many times over its training data, rounded up to whole steps; see
    [Stages](job-file.md#stages)."""
    tokens: Count | None = None
    """The stage trains on this many tokens, such as `2e9`, rounded up to whole steps. Padding and
    prompts count too."""
    trainable_parameters_mask: Mask | None = None
    optimizer: Optimizer
    objective: dict[str, Any] = Field(default_factory=dict)
    data: Data = Data()
    mesh: Mesh = Mesh()
    memory: Memory = Memory()
    cluster: StageCluster = StageCluster()

    @model_validator(mode="after")
    def _check_length(self) -> Self:
        match [key for key in LENGTH_KEYS if getattr(self, key) is not None]:
            case []:
                raise missing("steps", "add it to the job, or epochs or tokens instead")
            case [first, second, *_]:
                raise problem(second, getattr(self, second), f"{first} is given too; keep one")
        return self


class Job(Section):
    """A whole run. Relative paths given here are relative to the current directory."""

    name: Name
    """The MLflow run and the default `run_dir` take this name. The default is the job file's
    name."""
    trainer: str = "lm"
    """The trainer is `lm` (or `moe`) for language models, `embedding` for sparse embedding tables,
    or [your own](own-model.md), written `my_package.module:MyTrainer`."""
    seed: Annotated[int, Field(ge=0, le=2**32 - 1), at_most(2**32 - 1)] = 0
    """The seed determines the initial weights and the order of the data."""
    run_dir: str = ""
    """Checkpoints, metrics and logs go to this folder, which every host must mount, or to this path
    [in a bucket](buckets.md). The default is `runs/<name>`."""
    model: dict[str, Any] = Field(default_factory=dict)
    """This block describes the model. Its keys depend on the trainer; see
    [Language models](language-models.md) and [Sparse embeddings](embedding.md)."""
    data: Data = Data()
    """This block names the data and the tokenizer, and sets the batch size."""
    trainable_parameters_mask: Mask | None = None
    """Only parameters whose names contain a match of one of these regular expressions are trained;
    the rest are frozen. By default all are trained."""
    optimizer: OptimizerDefaults = OptimizerDefaults()
    """This block configures the optimizer and its learning-rate schedule."""
    objective: dict[str, Any] = Field(default_factory=dict)
    """This block configures the losses. Its keys depend on the trainer, and a stage may change
    them."""
    cluster: Cluster = Cluster()
    """This block describes the machines and how their faults are handled. A stage may change only
    `slices`."""
    mesh: Mesh = Mesh()
    """This block divides a slice's devices among the kinds of parallelism."""
    memory: Memory = Memory()
    """This block trades speed for memory, through remat and offloading."""
    checkpoint: Checkpoint = Checkpoint()
    """This block says when checkpoints are saved and which are kept."""
    tracking: Tracking = Tracking()
    """This block configures MLflow and the profiler."""
    start_from: StartFrom | None = None
    """This block starts the run from a checkpoint of another run, with its optimizer state and data
    position."""
    skip_batches: Annotated[tuple[tuple[Steps, Steps], ...], LIMITED] = ()
    """Training skips the batches of this range of steps, written `[first, last]`, or of a list of
    such ranges; see [Rollback](recovery.md#rollback)."""
    stages: Annotated[list[StageConfig], Field(min_length=1, max_length=MAX_STAGES)]
    """The stages in this list train in order. Each inherits the top level's settings and may
    override them."""

    def __init__(self, /, **keys: Any) -> None:
        check_extent(keys)
        keys = _plain(keys)
        if not keys.get("run_dir"):
            keys["run_dir"] = f"runs/{_folder_name(keys.get('name'))}"
        check_extent(keys := _with_stage_defaults(anchored(keys, Path.cwd())))
        with explained():
            super().__init__(**keys)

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
        # With epochs or tokens, this is checked again once they have been converted to steps.
        total = sum(stage.steps or MAX_STEPS for stage in self.stages)
        traced = self.tracking.trace_steps
        ranges = [("skip_batches", steps) for steps in self.skip_batches]
        for key, (first, last) in ranges + ([("tracking.trace_steps", traced)] if traced else []):
            if first > min(last, total):
                remedy = f"the first step should be at most the last, and at most the job's {total}"
                raise problem(key, [first, last], remedy)
        return self

    @model_validator(mode="after")
    def _check_devices(self) -> Self:
        hosts, each = self.cluster.hosts_per_slice, self.cluster.devices_per_host
        for index, stage in enumerate(self.stages):
            if (devices := stage.cluster.slices.max * hosts * each) > MAX_DEVICES:
                remedy = (
                    f"with cluster.hosts_per_slice = {hosts} and cluster.devices_per_host = {each} "
                    f"that is {devices:,} devices, and a job has at most {MAX_DEVICES:,}; lower one"
                )
                raise problem(
                    self.key_of(index, "cluster.slices"), stage.cluster.slices.max, remedy
                )
        return self

    @property
    def user_code(self) -> list[str]:
        """Lists the trainer and the optimizers that the job names as `module:attribute`."""
        names = self.trainer, *(stage.optimizer.name for stage in self.stages)
        return [name for name in dict.fromkeys(names) if ":" in name]

    def key_of(self, stage: int, key: str) -> str:
        """Returns a stage's dotted key as the user would set it: at the top level, if inherited."""
        value = attrgetter(key)
        return key if value(self.stages[stage]) == value(self) else f"stages.{stage}.{key}"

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
        """Omits inherited values, so that overriding a dumped job still reaches its stages."""
        job = dump(self)
        if "stages" in job:
            defaults = _stage_defaults(job) | dict.fromkeys(LENGTH_KEYS)
            job["stages"] = [diff(defaults, stage) for stage in job["stages"]]
        return job


def _stage_defaults(job: dict[str, Any]) -> dict[str, Any]:
    """Returns the top-level settings that every stage inherits."""
    shared = ("trainable_parameters_mask", "optimizer", "objective", "data", "mesh", "memory")
    defaults: dict[str, Any] = {"optimizer": {}} | {key: job[key] for key in shared if key in job}
    if isinstance(cluster := job.get("cluster"), dict) and "slices" in cluster:
        defaults["cluster"] = {"slices": as_range(cluster["slices"])}
    return defaults


def _with_stage_defaults(job: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(stages := job.get("stages"), list):
        return job
    if len(stages) > MAX_STAGES:  # before each gets its copy of the top level
        raise JobError(f"stages has {len(stages):,} entries; a job has at most {MAX_STAGES:,}")
    return job | {"stages": [merged(_stage_defaults(job), stage) for stage in stages]}


def _plain(value: Any) -> Any:
    """Converts the sections, paths and tuples that a program passes to what YAML would give."""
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
