"""The shapes and shardings of a stage's state and batches, on a mesh that need not exist."""

from contextlib import AbstractContextManager
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from shoal.job.spec import StageSpec
from shoal.parallel.layout import Layout
from shoal.parallel.memory_spaces import ON_HOST
from shoal.trainer import HasBlankExamples, Model, Trainer


def model_shapes(trainer: Trainer) -> Model:
    return jax.eval_shape(lambda: trainer.init(jax.random.key(0)))


class AbstractStage:
    def __init__(
        self,
        trainer: Trainer,
        shapes: Model,
        spec: StageSpec,
        layout: Layout,
        mesh: Mesh | None = None,
    ) -> None:
        self.spec, self.layout, self.stage = spec, layout, trainer.stage(spec, layout)
        explicit = (jax.sharding.AxisType.Explicit,) * len(layout.sizes)
        self._mesh = mesh or AbstractMesh(tuple(layout.sizes.values()), (*layout.sizes,), explicit)

        def placed(path: str, array: Any) -> jax.ShapeDtypeStruct:
            axes = layout.fit(tuple(trainer.partition(path, array.shape)), array.shape)
            return self.abstract(array.shape, array.dtype, jax.P(*axes))

        self.model = {path: placed(path, array) for path, array in shapes.items()}
        if isinstance(trainer, HasBlankExamples):
            example = trainer.blank_example(spec.data)
        else:
            example = self.stage.examples("train", np.arange(1))
        self.batch = {
            name: self.abstract(
                (layout.rows, *rows.shape[1:]), rows.dtype, jax.P(layout.batch_axes)
            )
            for name, rows in example.items()
        }
        with self.on_mesh():  # unlike `eval_shape`, this tells which arrays are on the host
            traced = jax.jit(self.stage.begin).trace(self.model, None, self.batch)
        self.carry = traced.out_tree.unflatten(map(self._of_type, traced.jaxpr.out_avals))

    def on_mesh(self) -> AbstractContextManager[Any]:
        if isinstance(self._mesh, AbstractMesh):
            return jax.sharding.use_abstract_mesh(self._mesh)
        return jax.set_mesh(self._mesh)

    def abstract(
        self, shape: tuple[int, ...], dtype: Any, spec: PartitionSpec, memory: str | None = None
    ) -> jax.ShapeDtypeStruct:
        sharding = NamedSharding(self._mesh, spec, memory_kind=memory)
        return jax.ShapeDtypeStruct(
            shape, jax.dtypes.canonicalize_dtype(dtype, True), sharding=sharding
        )

    def _of_type(self, kind: Any) -> jax.ShapeDtypeStruct:
        memory = ON_HOST if kind.memory_space == jax.memory.Space.Host else None
        return self.abstract(kind.shape, kind.dtype, kind.sharding.spec, memory)


def shardings(abstract: Any) -> Any:
    return jax.tree.map(lambda leaf: getattr(leaf, "sharding", leaf), abstract)
