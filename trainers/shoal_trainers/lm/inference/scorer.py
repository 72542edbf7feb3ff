"""The language-model loss for `shoal eval`, from the forward pass that training uses."""

from collections.abc import Callable

import jax
import numpy as np

from shoal.job.spec import StageSpec
from shoal.parallel.layout import Layout
from shoal.trainer import Batch, Model
from shoal_trainers.lm.stage import LmStage

_LENGTH_STEP = 64  # trimmed lengths are multiples of this, so that similar files share a program


class LossScorer:
    def __init__(
        self, stage: Callable[[StageSpec, Layout], LmStage], spec: StageSpec, layout: Layout
    ) -> None:
        self._stages = {"loss/lm": stage(spec, layout)}  # sparse, for a model with an indexer
        self._batch_shards = layout.rows // layout.microbatch_size
        if self._stages["loss/lm"].config.indexer:
            dense = spec.model_copy(update={"objective": {"indexer_sparse_training": False}})
            self._stages["loss/lm_dense"] = stage(dense, layout)

    def sums(self, model: Model, batch: Batch) -> dict[str, jax.Array]:
        return {"tokens": batch["loss_mask"].sum()} | {
            name: stage.forward(model, batch, {"lm"})["lm"].sum()
            for name, stage in self._stages.items()
        }

    def trimmed(self, batch: Batch) -> Batch:
        used = np.argwhere(batch["segment_ids"]).max(0, initial=0) + 1
        rows, length = used + -used % (self._batch_shards, _LENGTH_STEP)
        return {name: array[:rows, :length] for name, array in batch.items()}
