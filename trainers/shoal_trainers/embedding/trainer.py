"""The `embedding` trainer, as the platform sees it."""

from pathlib import Path

import jax
from flax import nnx

from shoal.checkpoint.reader import StoredModel
from shoal.data.mixture import Mixture
from shoal.errors import JobError
from shoal.job.data import Data
from shoal.job.mesh import AXES
from shoal.job.spec import Split, StageSpec
from shoal.parallel.layout import Layout
from shoal.trainer import Batch, Model, ModelSize, Source
from shoal_trainers.embedding.clicks.task import Clicks
from shoal_trainers.embedding.config import ClicksConfig, EmbeddingConfig, NextWordConfig
from shoal_trainers.embedding.export import export
from shoal_trainers.embedding.layers.state import TableState
from shoal_trainers.embedding.network import Network, arrays
from shoal_trainers.embedding.next_word.task import NextWord
from shoal_trainers.embedding.stage import EmbeddingStage
from shoal_trainers.embedding.task import Task

_USED_AXES = ("data", "fsdp")


class EmbeddingTrainer:
    Config = EmbeddingConfig

    def __init__(self, model: NextWordConfig | ClicksConfig) -> None:
        self.config = model
        self.task: Task = Clicks(model) if isinstance(model, ClicksConfig) else NextWord(model)
        abstract = nnx.eval_shape(lambda: Network(model, self.task, (), nnx.Rngs(0)))
        self._dense = arrays(abstract, nnx.Param)
        dense, tables = sum(array.size for array in self._dense.values()), self.task.tables
        self.parameters = dense + sum(table.rows * table.width for table in tables)
        active = (min(t.rows, self.task.lookups_per_example[t.name]) * t.width for t in tables)
        self.active_parameters = dense + sum(active)

    def init(self, key: jax.Array) -> Model:
        return arrays(Network(self.config, self.task, (), nnx.Rngs(key)), (nnx.Param, TableState))

    def partition(self, path: str, shape: tuple[int, ...]) -> jax.sharding.PartitionSpec:
        """Shards tables over all devices: syncing replicas would cost more than the lookups."""
        return jax.P("fsdp" if path in self._dense else _USED_AXES)

    def stage(self, spec: StageSpec, layout: Layout) -> EmbeddingStage:
        for axis in AXES:
            if axis not in _USED_AXES and (size := layout.size(axis)) > 1:
                raise JobError(f"mesh.{axis} = {size}: this trainer uses only data and fsdp")
        self.task.check(spec.data)
        config = EmbeddingConfig.model_validate({"model": self.config, "objective": spec.objective})
        return EmbeddingStage(spec, layout, config, self.task, self._dense)

    def model_sizes(self) -> list[ModelSize]:
        return list(self.config.sizes())

    def blank_example(self, data: Data) -> Batch:
        return self.task.blank_example()

    def source(self, data: Data, split: Split) -> Source | Mixture:
        return self.task.source(data, split)

    def companions(self, data: Data) -> dict[str, bytes]:
        return self.task.tokenizer_files()

    def export(self, stored: StoredModel, data: Data, folder: Path, dtype: str | None) -> None:
        export(self.config, self.task, stored, folder, dtype or "float32")
