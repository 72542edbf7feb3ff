"""The shapes and shardings of a stage's state and batches, on a mesh that need not exist."""

from contextlib import AbstractContextManager
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from shoal.compilation.example_check import check_examples
from shoal.job.spec import StageSpec
from shoal.parallel.layout import Layout
from shoal.parallel.memory_spaces import ON_HOST
from shoal.trainer import HasBlankExamples, Model, Trainer


def model_shapes(trainer: Trainer) -> Model:
    return jax.eval_shape(lambda: trainer.init(jax.random.key(0)))


class AbstractStage:
    """A trainer's stage, with its `model`, `carry` and `batch` as sharded `ShapeDtypeStruct`s."""

    def __init__(
        self,
        trainer: Trainer,
        shapes: Model,
        spec: StageSpec,
        layout: Layout,
        mesh: Mesh | None = None,
    ) -> None:
        self.trainer, self.spec, self.layout = trainer, spec, layout
        self.stage = trainer.stage(spec, layout)
        explicit = (jax.sharding.AxisType.Explicit,) * len(layout.sizes)
        self.mesh = mesh or AbstractMesh(tuple(layout.sizes.values()), (*layout.sizes,), explicit)

        def sharded(path: str, array: Any) -> jax.ShapeDtypeStruct:
            axes = layout.fit(tuple(trainer.partition(path, array.shape)), array.shape)
            return self.array(array.shape, array.dtype, jax.P(*axes))

        self.model = {path: sharded(path, array) for path, array in shapes.items()}
        if isinstance(trainer, HasBlankExamples):
            example = trainer.blank_example(spec.data)
        else:
            example = self.stage.examples("train", np.arange(1))
            check_examples(example)
        self.batch = {
            name: self.array((layout.rows, *part.shape[1:]), part.dtype, jax.P(layout.batch_axes))
            for name, part in example.items()
        }
        with self.on_mesh():  # unlike `eval_shape`, a trace tells which arrays are on the host
            traced = jax.jit(self.stage.begin).trace(self.model, None, self.batch)
        self.carry = traced.out_tree.unflatten(map(self._from_aval, traced.jaxpr.out_avals))

    def on_mesh(self) -> AbstractContextManager[Any]:
        if isinstance(self.mesh, AbstractMesh):
            return jax.sharding.use_abstract_mesh(self.mesh)
        return jax.set_mesh(self.mesh)

    def array(
        self, shape: tuple[int, ...], dtype: Any, spec: PartitionSpec, memory: str | None = None
    ) -> jax.ShapeDtypeStruct:
        sharding = NamedSharding(self.mesh, spec, memory_kind=memory)
        return jax.ShapeDtypeStruct(
            shape, jax.dtypes.canonicalize_dtype(dtype, True), sharding=sharding
        )

    def _from_aval(self, aval: Any) -> jax.ShapeDtypeStruct:
        memory = ON_HOST if aval.memory_space == jax.memory.Space.Host else None
        return self.array(aval.shape, aval.dtype, aval.sharding.spec, memory)


def shardings(abstract: Any) -> Any:
    return jax.tree.map(lambda leaf: getattr(leaf, "sharding", leaf), abstract)
