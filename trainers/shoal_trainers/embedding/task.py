"""The interface of a prediction task: its tables, its data, its loss and its metrics."""

from collections.abc import Callable
from typing import Any, Protocol

import jax
import numpy as np

from shoal.data.mixture import Mixture
from shoal.job.data import Data
from shoal.job.spec import Split, StageSpec
from shoal.trainer import Batch, Source
from shoal_trainers.embedding.config import TableConfig
from shoal_trainers.embedding.layers.features import Feature


class Task(Protocol):
    """A task's batches hold `ids.<feature>`, `label` and `loss_mask`.

    They may also hold `weights.<feature>` and `numeric`.
    """

    loss_name: str
    tables: list[TableConfig]
    features: dict[str, Feature]
    inputs: int  # the input width of the dense layers
    outputs: int
    lookups_per_example: dict[str, int]  # the most ids that an example has, by table

    def check(self, data: Data) -> None:
        """Raises `JobError` for `data` settings that the task would ignore."""

    def source(self, data: Data, split: Split) -> Source | Mixture: ...

    def tokenizer_files(self) -> dict[str, bytes]: ...

    def blank_example(self) -> Batch: ...

    def examples(self, spec: StageSpec, split: Split) -> Callable[[np.ndarray], Batch]: ...

    def losses(self, logits: jax.Array, labels: jax.Array) -> jax.Array: ...

    def eval_counts(self, logits: jax.Array, batch: Batch) -> jax.Array:
        """Returns counts that add up over an evaluation's batches, for `eval_metrics`."""

    def eval_metrics(self, counts: Any, examples: float) -> dict[str, float]: ...
