"""A training stage of a stock Flax module."""

import inspect
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from shoal.errors import JobError
from shoal.job.mesh import AXES
from shoal.job.spec import Split, StageSpec
from shoal.kit import flax_variables
from shoal.kit.flax_modes import set_mode
from shoal.kit.gradient_stage import GradientStage
from shoal.kit.nnx_state import by_path, dotted
from shoal.kit.optim.protocol import Arrays
from shoal.parallel.layout import Layout
from shoal.trainer import Batch, Metrics, Model


class FlaxStage(GradientStage):
    honours = GradientStage.honours | {"norms_by"}

    def __init__(
        self,
        spec: StageSpec,
        layout: Layout,
        abstract: nnx.Module,
        examples: Callable[[Split, np.ndarray], Batch],
        loss: Callable[..., jax.Array],
        tokens_per_example: int,
    ) -> None:
        trained = flax_variables.trained_parameters(abstract, spec)
        super().__init__(spec, layout, trained, {"mean": 1.0})
        self._abstract, self._examples, self._loss = abstract, examples, loss
        self._graph, self._state = nnx.split(abstract)
        self._is_random = bool(by_path(nnx.state(abstract, nnx.RngState)))
        self._statistics = by_path(nnx.state(abstract, nnx.BatchStat)).keys()
        variables = by_path(nnx.state(abstract, nnx.Not(nnx.RngState)))
        self.frozen_arrays = variables.keys() - {part.path for part in trained} - self._statistics
        self.tokens_per_step = spec.data.batch_size * tokens_per_example

    def notices(self) -> Iterator[str]:
        if fixed := ", ".join(flax_variables.integer_parameters(self._abstract)):
            yield f"these parameters are not trained, since integers have no gradient: {fixed}"
        named = flax_variables.annotations(self._abstract).values()
        if unknown := {axis for spec in named for axes in spec for axis in axes} - {*AXES}:
            yield (
                f"the module's annotations shard nothing along {', '.join(sorted(unknown))}; "
                f"the mesh's axes are {', '.join(AXES)}"
            )

    def examples(self, split: Split, indices: np.ndarray) -> Batch:
        given = self._examples(split, indices)
        if not (hasattr(given, "items") and given):
            raise JobError(
                f"the trainer's examples returned {type(given).__name__}; "
                'return a dictionary of arrays, such as {"x": x, "y": y}'
            )
        arrays = {name: np.asarray(array) for name, array in given.items()}
        counts = {name: len(array) if array.ndim else 0 for name, array in arrays.items()}
        count = max(counts.values())
        if count > min(counts.values()) or (count != len(indices) and split == "train"):
            raise JobError(f"the trainer gave {counts} examples for {len(indices)} indices")
        return arrays | {"_real": np.ones(count, bool), "_index": indices[:count].astype(np.uint32)}

    def counts(self, batch: Batch) -> Arrays:
        return {"mean": batch["_real"].sum()}

    def totals(self, model: Model, batch: Batch, evaluating: bool) -> tuple[Arrays, Any]:
        # Stock modules say nothing of sharding, so the compiler works it out.
        @jax.sharding.auto_axes(out_sharding=jax.P())
        def total(model: Model, batch: Batch) -> tuple[jax.Array, Model]:
            real, index = batch.pop("_real"), batch.pop("_index")
            # Padding becomes a copy of a real example, since zeros might give NaN gradients.
            arrays = jax.tree.map(lambda a: jnp.where(real, a.T, a[:1].T).T, batch)
            forward = partial(self._forward, model, not evaluating)
            if self._statistics and not evaluating and jax.eval_shape(forward, arrays, index[0])[1]:
                losses, statistics = forward(self._whole_batch(arrays), index[0])
                return losses.sum(dtype=jnp.float32), statistics
            if self._is_random:  # one by one, so that an example's dropout follows from its index
                alone = jax.tree.map(lambda array: array[:, None], arrays)
                losses = jax.vmap(lambda *example: forward(*example)[0][0])(alone, index)
            else:
                losses, _ = forward(arrays, index[0])
            return jnp.where(real, losses, 0).sum(dtype=jnp.float32), {}

        loss, statistics = total(model, batch)
        return {"mean": loss}, statistics

    def after_update(self, model: Model, statistics: Any) -> tuple[Model, Metrics]:
        return model | {path: new.astype(model[path].dtype) for path, new in statistics.items()}, {}

    def _whole_batch(self, arrays: Batch) -> Batch:
        """Batch statistics cover the global batch, without its padding, whatever the mesh is."""
        if self.layout.microbatches > 1:
            raise JobError(
                f"the module's {min(self._statistics)} is a statistic of the whole batch, so that "
                "cannot be cut into micro-batches; remove data.microbatch_size, or use GroupNorm"
            )
        return jax.tree.map(lambda array: array[: self.spec.data.batch_size], arrays)

    def _forward(
        self, model: Model, training: bool, arrays: Batch, index: jax.Array
    ) -> tuple[jax.Array, Model]:
        """Returns each example's loss, and the batch statistics that the module has changed."""
        module = self._module(model, index)
        set_mode(module, training)
        asks_for_mode = "training" in inspect.signature(self._loss).parameters
        with nnx.use_eager_sharding(False):
            losses = self._loss(module, arrays, **({"training": training} if asks_for_mode else {}))
        if jnp.shape(losses) != (wanted := (len(next(iter(arrays.values()))),)):
            code = self._loss.__code__
            raise JobError(
                f"{code.co_filename}:{code.co_firstlineno}: the trainer's loss has the shape "
                f"{jnp.shape(losses)}; return one for each example, {wanted}, and Shoal takes "
                "their mean"
            )
        after = by_path(nnx.state(module, nnx.BatchStat))
        return losses, {
            path: after[path] for path in self._statistics if after[path] is not model[path]
        }

    def _module(self, model: Model, index: jax.Array) -> nnx.Module:
        """Returns the module with these arrays, and random streams that follow from `index`."""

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
        return nnx.merge(self._graph, nnx.map_state(filled, self._state))
