"""A stage's functions, compiled for one mesh."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jax.stages import Compiled

from shoal.compilation.abstract_stage import AbstractStage, shardings
from shoal.compilation.cache import Executables
from shoal.compilation.options import compiler_options
from shoal.errors import RunFailed
from shoal.job.spec import StageSpec
from shoal.parallel.device_mesh import make_mesh
from shoal.parallel.layout import Layout
from shoal.parallel.memory_spaces import placed
from shoal.trainer import Batch, Carry, LoadsWeights, Model, Refills, Trainer
from shoal.worker.batches import Batches


class Programs(AbstractStage):
    def __init__(
        self,
        trainer: Trainer,
        shapes: Model,
        spec: StageSpec,
        layout: Layout,
        devices: Sequence[jax.Device],
        executables: Executables | None = None,
    ) -> None:
        self.mesh = make_mesh(layout, devices)
        super().__init__(trainer, shapes, spec, layout, self.mesh)
        self._trainer, self._executables = trainer, executables
        self._everywhere = NamedSharding(self.mesh, jax.P())

    @cached_property
    def batches(self) -> Batches:
        return Batches(self.stage, self.spec, self.batch)

    def initial_model(self) -> Model:
        trainer = self._trainer
        loaded = trainer.load(self.model) if isinstance(trainer, LoadsWeights) else {}
        if not (fresh := {path: a for path, a in self.model.items() if path not in loaded}):
            return loaded

        # With automatic axes the compiler draws each shard where it will live.
        @jax.sharding.auto_axes(out_sharding=jax.tree.map(lambda a: a.sharding.spec, fresh))
        def init() -> Model:
            model = trainer.init(jax.random.key(self.spec.seed))
            return {path: model[path] for path in fresh}

        return loaded | self._compile("init", init, (), fresh)()

    def begin(self, model: Model, previous: Carry | None) -> Carry:
        """Frees what it does not take over of `previous` first, so two carries never coexist."""
        arguments = (model, previous, self.batches.train(self.spec.first_step))
        program = self._compile("begin", self.stage.begin, arguments, self.carry, (1,))
        used = program.input_shardings[0][1]
        jax.tree.map(lambda array, sharding: sharding or array.delete(), previous, used)
        return program(*arguments)

    def refill(self, model: Model, carry: Carry, next_step: int) -> Carry:
        assert isinstance(self.stage, Refills)
        arguments = (model, carry, self.batches.train(next_step))
        return self._compile("refill", self.stage.refill, arguments, self.carry, (1,))(*arguments)

    def finish(self, model: Model, carry: Carry) -> Model:
        program = self._compile("finish", self.stage.finish, (model, carry), self.model, (0,))
        return program(model, carry)

    @cached_property
    def step(self) -> Compiled:
        """(model, carry, batches, step number) -> (model, carry, metrics)"""

        def step(model: Model, carry: Carry, batches: tuple[Batch, ...], n: jax.Array) -> Any:
            key = jax.random.fold_in(jax.random.key(self.spec.seed), n)
            return self.stage.step(model, carry, batches, key)

        batches = (self.batch,) * (1 + self.stage.lookahead)
        arguments = (self.model, self.carry, batches, self.abstract((), np.int32, jax.P()))
        outputs = (self.model, self.carry, self._everywhere)
        return self._compile("step", step, arguments, outputs, (0, 1))

    @cached_property
    def evaluate(self) -> Compiled:
        arguments = (self.model, self.batch)
        return self._compile("evaluate", self.stage.evaluate, arguments, self._everywhere)

    @cached_property
    def all_finite(self) -> Compiled:
        """(model, carry) -> whether they are fit to be saved. A carry may well hold infinities."""

        def all_finite(model: Model, carry: Carry) -> jax.Array:
            faults = [~jnp.isfinite(array).all() for array in _floats(model)]
            faults += [jnp.isnan(placed(array, on_host=False)).any() for array in _floats(carry)]
            return ~jnp.array(faults, bool).any()

        return self._compile("all_finite", all_finite, (self.model, self.carry), self._everywhere)

    def _compile(
        self,
        name: str,
        function: Callable[..., Any],
        arguments: tuple[Any, ...],
        outputs: Any,
        donated: tuple[int, ...] = (),
    ) -> Compiled:
        runs_once = name in ("init", "begin", "refill", "finish")
        options = compiler_options(self.layout.accelerator, self.spec.memory, runs_once)

        def build() -> Compiled:
            jitted = jax.jit(function, out_shardings=shardings(outputs), donate_argnums=donated)
            with jax.set_mesh(self.mesh):
                try:
                    lowered = jitted.lower(*arguments)
                except OSError:
                    raise
                except Exception as error:  # tracing sees only shapes, so it would fail again
                    raise RunFailed(f"{type(error).__name__} in {name}: {error}") from error
                return lowered.compile(options)

        if self._executables is None:
            return build()
        setting = self.spec.index, str(self.spec.memory), self.layout.microbatches, name
        return self._executables.get(repr(setting), self.mesh, build)


def _floats(tree: Any) -> list[jax.Array]:
    return [leaf for leaf in jax.tree.leaves(tree) if jnp.issubdtype(leaf.dtype, jnp.floating)]
