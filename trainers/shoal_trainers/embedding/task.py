"""What differs between the things that the trainer can predict."""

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
    """A batch has `real`, `label` and `ids.<feature>`; perhaps `weights.<feature>`, `numeric`."""

    loss_name: str
    tables: list[TableConfig]
    features: dict[str, Feature]
    inputs: int  # of the dense part
    outputs: int
    rows_per_example: dict[str, int]  # by table, at most

    def check(self, data: Data) -> None:
        """Refuses the settings that it would ignore."""

    def source(self, data: Data, split: Split) -> Source | Mixture: ...

    def companions(self) -> dict[str, bytes]: ...

    def blank_example(self) -> Batch: ...

    def examples(self, spec: StageSpec, split: Split) -> Callable[[np.ndarray], Batch]: ...

    def losses(self, logits: jax.Array, labels: jax.Array) -> jax.Array: ...

    def tally(self, logits: jax.Array, batch: Batch) -> jax.Array:
        """Sums to add up over an evaluation."""

    def scores(self, tally: Any, examples: float) -> dict[str, float]: ...
