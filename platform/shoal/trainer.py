"""What the platform asks of a trainer, and how it finds one.

State has two parts. The model is permanent; the carry belongs to a stage. Neither's global shapes
may depend on the layout, so that any checkpoint restores on any mesh.
"""

from __future__ import annotations

import importlib
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol, TypeAlias, runtime_checkable

from shoal.data.types import Batch as Batch
from shoal.data.types import ParallelMap as ParallelMap
from shoal.data.types import Source as Source
from shoal.errors import JobError, MissingInput, ShoalError
from shoal.job.section import explained

if TYPE_CHECKING:
    from collections.abc import Iterable, Sequence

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
    "moe": "shoal_trainers.lm.trainer:MoeTrainer",
    "embedding": "shoal_trainers.embedding.trainer:EmbeddingTrainer",
}


class Stage(Protocol):
    """Apart from `examples` and `summarise`, these are pure, and the platform compiles them."""

    lookahead: int  # later batches that a step also sees; empty past the stage's end
    trainable_parameters: int

    def examples(self, split: Split, indices: np.ndarray) -> Batch:
        """NumPy rows for the indices, in order. Evaluation may run out and return fewer."""

    def begin(self, model: Model, previous: Carry | None, first: Batch) -> Carry: ...

    def step(
        self, model: Model, carry: Carry, batches: tuple[Batch, ...], key: jax.Array
    ) -> tuple[Model, Carry, Metrics]: ...

    def finish(self, model: Model, carry: Carry) -> Model:
        """Drains the carry into the model when the next stage takes over."""

    def evaluate(self, model: Model, batch: Batch) -> Any:
        """A tree of sums over the batch, which the platform adds up over an evaluation."""

    def summarise(self, sums: Any) -> dict[str, float]:
        """An evaluation's metrics from its sums."""


@runtime_checkable
class Refills(Protocol):
    """Optional: a stage whose carry holds something of the batches that it saw ahead."""

    def refill(self, model: Model, carry: Carry, upcoming: Batch) -> Carry:
        """After a restore. The stage may have been extended since, or its batches skipped."""


@runtime_checkable
class CountsTokens(Protocol):
    """Optional: a stage whose examples are not `data.seq_len` tokens each."""

    tokens_per_step: int


@runtime_checkable
class CountsFlops(Protocol):
    """Optional: a stage whose steps also report `flops_per_s` and `mfu`."""

    flops_per_step: float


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
    """What a step needs for one device, beside the model and the carry."""

    gradients: int
    temporaries: int = 0
    on_host: int = 0


@runtime_checkable
class EstimatesMemory(Protocol):
    """Optional: for `shoal plan` and `memory.mode: auto`, which otherwise count only the state."""

    honours: frozenset[str]  # the keys under `memory` that change what the stage does

    def step_bytes(self, model: Model) -> StepBytes:
        """`model` is abstract, with shardings."""


class Trainer(Protocol):
    Config: ClassVar[type[BaseModel]]  # with the fields `model` and `objective`

    def __init__(self, model: Any) -> None:
        """Takes the job's `model`, as `Config` parsed it."""

    def init(self, key: jax.Array) -> Model: ...

    def partition(self, path: str, shape: tuple[int, ...]) -> jax.sharding.PartitionSpec:
        """The job's axes to shard over. The platform keeps those of their factors that divide."""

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
        """NumPy arrays of one row."""


@runtime_checkable
class CountsParameters(Protocol):
    """Optional: a model that holds more than its parameters, such as accumulators."""

    @property
    def parameters(self) -> int: ...


@runtime_checkable
class CountsActiveParameters(Protocol):
    """Optional: a model of which one token uses only a part."""

    @property
    def active_parameters(self) -> int: ...


@runtime_checkable
class LoadsWeights(Protocol):
    """Optional: a trainer that can start from stored weights."""

    def weights_fingerprint(self) -> str | None:
        """Equal for the same stored weights, if the job names any."""

    def load(self, abstract: Model) -> Model:
        """The stored arrays, sharded as in `abstract`. `init` supplies those left out."""


@runtime_checkable
class ChecksWeights(Protocol):
    """Optional: asked only before a run's first checkpoint, while it needs the stored weights."""

    def check_weights(self) -> list[str]:
        """Raises `JobError` if they do not fit. Returns notices, as of parts that are left out."""


@runtime_checkable
class LimitsMesh(Protocol):
    """Optional: a trainer with sizes that the mesh must divide."""

    def divisions(self, data: Data) -> Sequence[Division]: ...


@runtime_checkable
class Exports(Protocol):
    """Optional: for `shoal export`."""

    def companions(self, data: Data) -> dict[str, bytes]:
        """Files such as the tokenizer's, by name. The run keeps them for its exports."""

    def export(self, stored: StoredModel, data: Data, folder: Path, dtype: str | None) -> None:
        """The checkpoint is as a step left it: `finish` has not drained its carry."""


# Released names.
Spread = ParallelMap
HasIdleParameters = CountsActiveParameters


def find_trainer(name: str) -> type[Trainer]:
    module_name, colon, class_name = BUILT_IN.get(name, name).partition(":")
    if not (module_name and colon and class_name):
        raise JobError(
            f"trainer = {name!r}: should be {', '.join(BUILT_IN)} or my_package.module:MyTrainer"
        )
    # `shoal` and `python -m shoal` must find the same modules.
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        return getattr(importlib.import_module(module_name), class_name)
    except ShoalError:
        raise
    except ModuleNotFoundError as error:
        raise MissingInput(f"trainer = {name!r}: {error}; install it or set PYTHONPATH") from None
    except Exception as error:
        raise JobError(f"trainer = {name!r}: importing it failed with {error!r}") from error


def count_parameters(trainer: Trainer, shapes: Model) -> int:
    if isinstance(trainer, CountsParameters):
        return trainer.parameters
    return sum(array.size for array in shapes.values())


def parse_config(trainer: type[Trainer], job: Job, stage: int) -> Any:
    """The job's `model` and one stage's `objective`, as the trainer's schema reads them."""
    with explained({"objective": f"stages.{stage}.objective"}):
        return trainer.Config.model_validate(
            {"model": job.model, "objective": job.stages[stage].objective}
        )


def build_trainer(job: Job) -> Trainer:
    trainer = find_trainer(job.trainer)
    return trainer(parse_config(trainer, job, 0).model)
