"""The programs that train a stage: each one's function, signature and compiler options."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding

from shoal.compilation.abstract_stage import AbstractStage
from shoal.compilation.options import Effort, compiler_options
from shoal.compilation.program import Program
from shoal.parallel.memory_spaces import placed, shard_bytes
from shoal.trainer import Batch, Carry, Model, Refills

_SMALL_STEP_FLOPS = 5e9  # for one device; about a tenth of a second on a core
_SMALL_STATE_BYTES = 1 << 20  # checking it unoptimized takes 2 ms, before every snapshot
_FEW_BATCHES = 32  # of evaluation in a stage: too few to win back the seconds of optimizing


class StagePrograms:
    def __init__(self, abstract: AbstractStage, options: Mapping[str, Any] | None = None) -> None:
        """`options` are the job's `cluster.compiler_options`."""
        assert isinstance(abstract.mesh, Mesh)
        self._options = dict(options or {})
        self._abstract, self._stage, self._mesh = abstract, abstract.stage, abstract.mesh
        self._model, self._carry, self._batch = abstract.model, abstract.carry, abstract.batch
        self._replicated = NamedSharding(abstract.mesh, jax.P())
        data, parameters = abstract.spec.data, sum(a.size for a in abstract.model.values())
        flops = 6 * parameters * data.seq_len * data.batch_size / abstract.layout.devices
        self._is_small = flops < _SMALL_STEP_FLOPS
        self._effort: Effort = "light" if self._is_small else "full"

    def init(self, paths: Collection[str]) -> Program:
        """() -> those arrays of a new model"""
        fresh = {path: self._model[path] for path in paths}

        # With automatic axes, the compiler draws each shard on the device where it will live.
        @jax.sharding.auto_axes(out_sharding=jax.tree.map(lambda a: a.sharding.spec, fresh))
        def init() -> Model:
            model = self._abstract.trainer.init(jax.random.key(self._abstract.spec.seed))
            return {path: model[path] for path in fresh}

        return self._program("init", init, (), fresh)

    def begin(self, previous: Carry | None) -> Program:
        """(model, the previous stage's carry, the first batch) -> carry"""
        arguments = (self._model, previous, self._batch)
        return self._program("begin", self._stage.begin, arguments, self._carry, donated=(1,))

    def refill(self) -> Program:
        """(model, restored carry, the next batch) -> carry"""
        assert isinstance(self._stage, Refills)
        arguments = (self._model, self._carry, self._batch)
        return self._program("refill", self._stage.refill, arguments, self._carry, donated=(1,))

    def finish(self) -> Program:
        """(model, carry) -> model"""
        arguments = (self._model, self._carry)
        return self._program("finish", self._stage.finish, arguments, self._model, donated=(0,))

    def step(self) -> Program:
        """(model, carry, batches, step number) -> (model, carry, metrics)"""

        def step(model: Model, carry: Carry, batches: tuple[Batch, ...], n: jax.Array) -> Any:
            key = jax.random.fold_in(jax.random.key(self._abstract.spec.seed), n)
            return self._stage.step(model, carry, batches, key)

        batches = (self._batch,) * (1 + self._stage.lookahead)
        number = self._abstract.array((), np.int32, jax.P())
        arguments = (self._model, self._carry, batches, number)
        outputs = (self._model, self._carry, self._replicated)
        return self._program("step", step, arguments, outputs, (0, 1), self._effort)

    def evaluate(self) -> Program:
        """(model, batch) -> sums"""
        function, arguments = self._stage.evaluate, (self._model, self._batch)
        spec = self._abstract.spec
        batches = spec.data.eval_batches * (1 + spec.steps // spec.data.eval_every_steps)
        effort: Effort = "none" if self._is_small and batches <= _FEW_BATCHES else self._effort
        return self._program("evaluate", function, arguments, self._replicated, effort=effort)

    def all_finite(self) -> Program:
        """(model, carry) -> whether they are fit to be saved"""
        arguments = (self._model, self._carry)
        effort: Effort = "none" if shard_bytes(arguments) < _SMALL_STATE_BYTES else "full"
        return self._program("all_finite", _all_finite, arguments, self._replicated, effort=effort)

    def _program(
        self,
        name: str,
        function: Callable[..., Any],
        arguments: tuple[Any, ...],
        outputs: Any,
        donated: tuple[int, ...] = (),
        effort: Effort = "none",
    ) -> Program:
        spec, layout = self._abstract.spec, self._abstract.layout
        variant = f"stage {spec.index}, {spec.memory}, {layout.microbatches} micro-batches"
        options = compiler_options(layout.accelerator, spec.memory, effort) | self._options
        return Program(name, variant, function, arguments, outputs, donated, self._mesh, options)


def _all_finite(model: Model, carry: Carry) -> jax.Array:
    """A carry is checked for NaN only, since it may hold infinities on purpose."""
    faults = [~jnp.isfinite(array).all() for array in _floats(model)]
    faults += [jnp.isnan(placed(array, on_host=False)).any() for array in _floats(carry)]
    return ~jnp.array(faults, bool).any()


def _floats(tree: Any) -> list[jax.Array]:
    return [leaf for leaf in jax.tree.leaves(tree) if jnp.issubdtype(leaf.dtype, jnp.floating)]
