"""A trainer from a stock Flax NNX module, a loss and its examples."""

from abc import ABC, abstractmethod
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import pydantic
from flax import nnx

from shoal.checkpoint.reader import StoredModel
from shoal.checkpoint.safetensors import SHARD_BYTES, Pending, write_shards
from shoal.errors import JobError
from shoal.job.data import Data
from shoal.job.mesh import AXES
from shoal.job.section import Section
from shoal.job.spec import Split, StageSpec
from shoal.kit.gradient_stage import GradientStage
from shoal.kit.nnx_state import by_path, dotted
from shoal.kit.optim.protocol import Arrays
from shoal.kit.parameters import Trained, match_mask
from shoal.parallel.layout import Layout
from shoal.trainer import Batch, Model

__all__ = ["Data", "FlaxTrainer", "Section"]


class FlaxTrainer(ABC):
    """Subclasses give `module`, `examples` and `loss`, and may declare the job's `model` keys."""

    Settings: ClassVar[type[Section]] = Section
    Config: ClassVar[type[pydantic.BaseModel]]

    def __init_subclass__(cls) -> None:
        cls.Config = pydantic.create_model("Config", model=cls.Settings, objective=Section)

    def __init__(self, model: Any) -> None:
        self.settings = model

    @abstractmethod
    def module(self, rngs: nnx.Rngs) -> nnx.Module: ...

    @abstractmethod
    def examples(self, data: Data, split: Split, indices: np.ndarray) -> Batch:
        """Returns NumPy arrays with an example for each index, always the same for an index."""

    @abstractmethod
    def loss(self, module: Any, batch: Batch) -> jax.Array:
        """Returns each example's loss, which must not depend on the other examples."""

    def tokens_per_example(self, data: Data) -> int:
        return 1

    def partition(self, path: str, shape: tuple[int, ...]) -> jax.sharding.PartitionSpec:
        """Matrices are sharded over `fsdp` by their longest side."""
        if len(shape) < 2:
            return jax.P()
        return jax.P(*[None] * shape.index(max(shape)), "fsdp")

    def init(self, key: jax.Array) -> Model:
        return by_path(nnx.state(self._built(nnx.Rngs(key)), nnx.Not(nnx.RngState)))

    def stage(self, spec: StageSpec, layout: Layout) -> "_FlaxStage":
        for axis in AXES if type(self).partition is FlaxTrainer.partition else ():
            if axis not in ("data", "fsdp") and (size := layout.size(axis)) > 1:
                raise JobError(f"mesh.{axis} = {size}: override the trainer's partition to use it")
        if statistics := by_path(nnx.state(self._abstract, nnx.BatchStat)):
            raise JobError(
                f"the module's {min(statistics)} is a batch statistic, which would depend on the "
                "cluster's size; use LayerNorm, GroupNorm or RMSNorm"
            )
        return _FlaxStage(spec, layout, self, self._abstract)

    def companions(self, data: Data) -> dict[str, bytes]:
        return {}

    def export(self, stored: StoredModel, data: Data, folder: Path, dtype: str | None) -> None:
        """Writes safetensors, named by the variables' dotted paths."""

        def pending(path: str, array: Any) -> Pending:
            kind = jnp.dtype(dtype if dtype and path in parameters else kinds[path].dtype)
            return Pending(path, array.shape, kind, lambda: [array.read()])

        kinds, parameters = (by_path(nnx.state(self._abstract, k)) for k in (..., nnx.Param))
        write_shards(folder, [pending(*item) for item in stored.arrays().items()], SHARD_BYTES)

    @cached_property
    def _abstract(self) -> nnx.Module:
        return nnx.eval_shape(lambda: self._built(nnx.Rngs(0)))

    def _built(self, rngs: nnx.Rngs) -> nnx.Module:
        """While tracing, Flax takes an array outside any variable for a static value."""
        module = self.module(rngs)
        for _, part in list(nnx.iter_modules(module)):
            for name, value in list(vars(part).items()):
                if isinstance(value, jax.core.Tracer):
                    setattr(part, name, nnx.data(value))
        return module


class _FlaxStage(GradientStage):
    def __init__(
        self, spec: StageSpec, layout: Layout, trainer: FlaxTrainer, abstract: nnx.Module
    ) -> None:
        parameters = by_path(nnx.state(abstract, nnx.Param))
        chosen = match_mask(spec, {path: np.array(path, object) for path in parameters})
        trained = [
            Trained(p, array.shape, chosen[p]) for p, array in parameters.items() if chosen[p]
        ]
        super().__init__(spec, layout, trained, {"mean": 1.0})
        self._trainer, (self._graph, self._state) = trainer, nnx.split(abstract)
        self._is_random = bool(by_path(nnx.state(abstract, nnx.RngState)))
        variables = by_path(nnx.state(abstract, nnx.Not(nnx.RngState)))
        self.frozen_arrays = variables.keys() - {part.path for part in trained}
        self.tokens_per_step = spec.data.batch_size * trainer.tokens_per_example(spec.data)

    def examples(self, split: Split, indices: np.ndarray) -> Batch:
        given = self._trainer.examples(self.spec.data, split, indices)
        arrays = {name: np.asarray(array) for name, array in given.items()}
        counts = {name: len(array) for name, array in arrays.items()}
        if (count := max(counts.values())) != len(indices) and split == "train":
            raise JobError(f"the trainer gave {counts} examples for {len(indices)} indices")
        return arrays | {"_real": np.ones(count, bool), "_index": indices[:count].astype(np.uint32)}

    def counts(self, batch: Batch) -> Arrays:
        return {"mean": batch["_real"].sum()}

    def totals(self, model: Model, batch: Batch, evaluating: bool) -> tuple[Arrays, Any]:
        # Stock modules say nothing of sharding, so the compiler works it out.
        @jax.sharding.auto_axes(out_sharding=jax.P())
        def total(model: Model, batch: Batch) -> jax.Array:
            real, index = batch.pop("_real"), batch.pop("_index")
            # Padding becomes a copy of a real example, since zeros might give NaN gradients.
            arrays = jax.tree.map(lambda a: jnp.where(real, a.T, a[:1].T).T, batch)
            if not self._is_random:
                losses = self._losses(model, evaluating, arrays, None)
            else:  # one by one, so that an example's dropout follows from its index alone
                alone = jax.tree.map(lambda array: array[:, None], arrays)
                losses = jax.vmap(lambda *a: self._losses(model, evaluating, *a)[0])(alone, index)
            return jnp.where(real, losses, 0).sum(dtype=jnp.float32)

        return {"mean": total(model, batch)}, None

    def _losses(self, model: Model, evaluating: bool, arrays: Batch, index: Any) -> jax.Array:
        def filled(path: Any, variable: Any) -> Any:
            if not isinstance(variable, nnx.Variable):
                return model[dotted(*path)]
            blank = variable.get_value()
            if isinstance(variable, nnx.RngCount):
                return variable.replace(jnp.zeros(blank.shape, blank.dtype))
            if isinstance(variable, nnx.RngKey):
                return variable.replace(jax.random.split(next(keys), blank.shape))
            return variable.replace(model[dotted(*path)])

        seed = jax.random.key(self.spec.seed)
        keys = (jax.random.fold_in(jax.random.fold_in(seed, index), n) for n in range(1 << 30))
        module = nnx.merge(self._graph, nnx.map_state(filled, self._state))
        module.eval() if evaluating else module.train()
        losses = self._trainer.loss(module, arrays)
        if jnp.shape(losses) != (wanted := (len(next(iter(arrays.values()))),)):
            raise JobError(
                f"the trainer's loss has the shape {jnp.shape(losses)}; return one for each "
                f"example, {wanted}, and Shoal takes their mean"
            )
        return losses
