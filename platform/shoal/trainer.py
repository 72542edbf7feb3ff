"""What the platform asks of a trainer, and how it finds one.

State has two parts. The model holds the weights, and lasts for the whole run. The carry, as in
`jax.lax.scan`, is whatever else a stage passes from step to step, such as optimizer state. The
global shapes of both must not depend on the layout, so that any checkpoint restores on any mesh.
"""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol, TypeAlias, runtime_checkable

from shoal.data.types import Batch as Batch
from shoal.data.types import ParallelMap as ParallelMap
from shoal.data.types import Source as Source
from shoal.errors import JobError
from shoal.job.section import explained
from shoal.user_code import import_named

if TYPE_CHECKING:
    from collections.abc import Collection, Iterable, Mapping, Sequence

    import jax
    import numpy as np
    from pydantic import BaseModel

    from shoal.checkpoint.reader import StoredModel
    from shoal.data.mixture import Mixture
    from shoal.job.data import Data
    from shoal.job.schema import Job
    from shoal.job.spec import Split, StageSpec
    from shoal.parallel.layout import Layout
    from shoal.parallel.validate import Division

Model: TypeAlias = dict[str, Any]  # arrays by dotted path
Carry: TypeAlias = dict[str, Any]  # any tree of arrays
Metrics: TypeAlias = dict[str, Any]  # scalars; a matrix is recorded at evaluations and saves

BUILT_IN = {
    "lm": "shoal_trainers.lm.trainer:LmTrainer",
    "moe": "shoal_trainers.lm.trainer:LmTrainer",  # the released name of lm
    "embedding": "shoal_trainers.embedding.trainer:EmbeddingTrainer",
}


class Stage(Protocol):
    """Apart from `examples` and `summarise`, these are pure, and the platform compiles them."""

    lookahead: int  # how many later batches a step also sees; they are padding past the end
    trainable_parameters: int

    def examples(self, split: Split, indices: np.ndarray) -> Batch:
        """Returns NumPy examples for the indices, in order. Evaluation may run out of them."""

    def begin(self, model: Model, previous: Carry | None, first: Batch) -> Carry:
        """Returns the initial carry, given the previous stage's and the first batch."""

    def step(
        self, model: Model, carry: Carry, batches: tuple[Batch, ...], key: jax.Array
    ) -> tuple[Model, Carry, Metrics]: ...

    def finish(self, model: Model, carry: Carry) -> Model:
        """Applies any updates that the carry still holds, before the next stage begins."""

    def evaluate(self, model: Model, batch: Batch) -> Any:
        """Returns a tree of sums over the batch, which the platform adds up over an evaluation."""

    def summarise(self, sums: Any) -> dict[str, float]:
        """Returns an evaluation's metrics from its sums."""


@runtime_checkable
class Refills(Protocol):
    """Optional: a stage whose carry holds results computed from its lookahead batches."""

    def refill(self, model: Model, carry: Carry, upcoming: Batch) -> Carry:
        """Recomputes them after a restore, since the next batch may have changed meanwhile."""


@runtime_checkable
class ReadsAhead(Protocol):
    """Optional: a stage whose examples are slow to fetch, as from a bucket."""

    def read_ahead(self, split: Split, indices: np.ndarray) -> None:
        """Starts to fetch examples that `examples` will be asked for, and returns at once."""


@runtime_checkable
class CountsTokens(Protocol):
    """Optional: a stage whose examples are not `data.seq_len` tokens each."""

    tokens_per_step: int


@runtime_checkable
class CountsFlops(Protocol):
    """Optional: a stage whose steps also report `flops_per_s` and `mfu`."""

    flops_per_step: float


@runtime_checkable
class FreezesArrays(Protocol):
    """Optional: a stage that leaves some of the model alone, which is then saved only once."""

    @property
    def frozen_arrays(self) -> Collection[str]:
        """The paths of the model's arrays that neither `step` nor `finish` ever changes."""


class IdleSetting(NamedTuple):
    """A key that a stage does not use. The notice reads "<key> has no effect <reason>".

    It is shown only if the job gives the key, and no other stage uses the same top-level value.
    """

    key: str  # dotted, without the `stages.N.` prefix
    reason: str


@runtime_checkable
class ChecksSettings(Protocol):
    """Optional: a stage that can tell which of the job's settings will not do what they say."""

    def notices(self) -> Iterable[str | IdleSetting]:
        """Returns warnings to show before training. Equal ones from several stages show once."""


class StepBytes(NamedTuple):
    """The memory that a step needs for one device, beside the model and the carry."""

    gradients: int
    temporaries: int = 0
    on_host: int = 0


@runtime_checkable
class EstimatesMemory(Protocol):
    """Optional: for `shoal plan` and `memory.mode: auto`, which otherwise count only the state."""

    honours: frozenset[str]  # the `memory` keys that it supports, and some of `optimizer`

    def step_bytes(self, model: Model) -> StepBytes:
        """`model` is abstract, with shardings."""


class Work(NamedTuple):
    """Something that one device does in a step. Parts with the same name are added up."""

    name: str
    flops: float
    memory_bytes: float  # read from the device's memory, and written to it


class Collective(NamedTuple):
    """An all-gather, a reduce-scatter or an all-to-all. An all-reduce is the first two."""

    name: str
    bytes: float  # of the gathered array, or of what one device gives to an all-to-all
    axes: tuple[str, ...]  # of the mesh, as in `Layout.sizes`
    all_to_all: bool = False


class StepWork(NamedTuple):
    work: Sequence[Work]
    collectives: Sequence[Collective] = ()
    in_float32: bool = False  # rather than in bfloat16


@runtime_checkable
class EstimatesTime(Protocol):
    """Optional: for `shoal plan`, which otherwise times only `flops_per_step`."""

    def step_work(self) -> StepWork:
        """Returns what the busiest device does in one step, beside the optimizer's update."""


class Trainer(Protocol):
    Config: ClassVar[type[BaseModel]]  # with the fields `model` and `objective`

    def __init__(self, model: Any) -> None:
        """Takes the job's `model`, as `Config` parsed it."""

    def init(self, key: jax.Array) -> Model: ...

    def partition(self, path: str, shape: tuple[int, ...]) -> jax.sharding.PartitionSpec:
        """Returns the job's axes to shard over. Those of their factors that divide are used."""

    def stage(self, spec: StageSpec, layout: Layout) -> Stage:
        """Raises `JobError` for settings that it cannot train. Reads no data."""


@runtime_checkable
class ReadsData(Protocol):
    """Optional: a trainer whose `data.train` and `data.eval` are checked and prepared up front."""

    def source(self, data: Data, split: Split) -> Source | Mixture: ...


@runtime_checkable
class HasBlankExamples(Protocol):
    """Optional: a trainer that knows a batch's shapes, so that planning needs no data."""

    def blank_example(self, data: Data) -> Batch:
        """Returns NumPy arrays with one example."""


@runtime_checkable
class CountsParameters(Protocol):
    """Optional: a model that holds more than its parameters, such as accumulators."""

    @property
    def parameters(self) -> int: ...


@runtime_checkable
class CountsActiveParameters(Protocol):
    """Optional: a sparse model, of which each token uses only some parameters."""

    @property
    def active_parameters(self) -> int: ...


class ModelSize(NamedTuple):
    """A key that sizes the model's arrays, with its value and that of a mid-sized model."""

    key: str  # dotted, within the job's `model` block
    value: int
    usual: int


@runtime_checkable
class NamesSizes(Protocol):
    """Optional: a job that does not fit the machine is blamed on its most unusual sizes."""

    def model_sizes(self) -> Iterable[ModelSize]: ...


@runtime_checkable
class LoadsWeights(Protocol):
    """Optional: a trainer that can start from stored weights."""

    def weights_fingerprint(self) -> str | None:
        """Returns a hash that identifies the stored weights, or None if the job names none."""

    def load(self, abstract: Model) -> Model:
        """Returns the stored arrays, sharded as in `abstract`. `init` supplies those left out."""


@runtime_checkable
class ChecksWeights(Protocol):
    """Optional: asked only before a run's first checkpoint, while it needs the stored weights."""

    def check_weights(self) -> list[str]:
        """Raises `JobError` if they do not fit. Returns notices, as of parts that are left out."""


@runtime_checkable
class ChangedDefaults(Protocol):
    """Optional: a trainer whose defaults have changed, which must not change a run that resumes."""

    earlier_defaults: ClassVar[Mapping[str, Any]]  # by `model.<key>` or `objective.<key>`


@runtime_checkable
class LimitsMesh(Protocol):
    """Optional: a trainer with sizes that the mesh must divide."""

    def divisions(self, data: Data) -> Sequence[Division]: ...


@runtime_checkable
class Exports(Protocol):
    """Optional: for `shoal export`."""

    def companions(self, data: Data) -> dict[str, bytes]:
        """Returns the files that go with the weights in an export, such as the tokenizer's."""

    def export(self, stored: StoredModel, data: Data, folder: Path, dtype: str | None) -> None:
        """Writes the weights. The checkpoint is as a step left it: `finish` has not run."""


# Released names.
Spread = ParallelMap
HasIdleParameters = CountsActiveParameters


def find_trainer(name: str) -> type[Trainer]:
    module_name, colon, class_name = BUILT_IN.get(name, name).partition(":")
    if not (module_name and colon and class_name):
        raise JobError(
            f"trainer = {name!r}: should be {', '.join(BUILT_IN)} or my_package.module:MyTrainer"
        )
    return import_named("trainer", BUILT_IN.get(name, name))


def count_parameters(trainer: Trainer, shapes: Model) -> int:
    if isinstance(trainer, CountsParameters):
        return trainer.parameters
    return sum(array.size for array in shapes.values())


def divisions_of(trainer: Trainer, data: Data) -> Sequence[Division]:
    return trainer.divisions(data) if isinstance(trainer, LimitsMesh) else ()


def tokens_per_step(data: Data, stage: Stage) -> int:
    if isinstance(stage, CountsTokens):
        return stage.tokens_per_step
    return data.batch_size * data.seq_len


def parse_config(trainer: type[Trainer], job: Job, stage: int) -> Any:
    """Validates the job's `model` and one stage's `objective` with the trainer's schema."""
    with explained({"objective": f"stages.{stage}.objective"}):
        return trainer.Config.model_validate(
            {"model": job.model, "objective": job.stages[stage].objective}
        )


def build_trainer(job: Job) -> Trainer:
    trainer = find_trainer(job.trainer)
    return trainer(parse_config(trainer, job, 0).model)
