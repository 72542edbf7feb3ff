"""A stage on real devices: its executables, and the calls that make its initial state."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import jax
from jax.stages import Compiled

from shoal.compilation.abstract_stage import AbstractStage
from shoal.compilation.program import Program
from shoal.compilation.programs import StagePrograms
from shoal.planning.estimate import MemoryEstimate, estimate
from shoal.trainer import Carry, LoadsWeights, Model
from shoal.worker.batches import Batches

Compiler = Callable[[Sequence[Program]], Sequence[Compiled]]


def compile_here(programs: Sequence[Program]) -> list[Compiled]:
    return [program.compile() for program in programs]


class CompiledStage:
    """Compiles each program when it is first needed, unless `precompile` has done so."""

    def __init__(
        self,
        abstract: AbstractStage,
        compiler: Compiler = compile_here,
        options: Mapping[str, Any] | None = None,
    ) -> None:
        self.abstract, self.programs = abstract, StagePrograms(abstract, options)
        self.spec, self.layout, self.stage = abstract.spec, abstract.layout, abstract.stage
        self.executables: dict[str, Compiled] = {}  # by the program's name
        self._compiler = compiler

    def precompile(self, programs: Sequence[Program], compiler: Compiler | None = None) -> None:
        """Several programs at once let several ranks work."""
        if missing := [program for program in programs if program.name not in self.executables]:
            compiled = (compiler or self._compiler)(missing)
            self.executables |= zip((program.name for program in missing), compiled, strict=True)

    def loop_programs(self) -> list[Program]:
        """Returns the programs that the step loop runs."""
        evaluation = [self.programs.evaluate()] if self.spec.data.eval_sets else []
        return [self.programs.step(), *evaluation, self.programs.all_finite()]

    @cached_property
    def planned(self) -> MemoryEstimate:
        return estimate(self.abstract)

    @cached_property
    def batches(self) -> Batches:
        return Batches(self.stage, self.spec, self.abstract.batch)

    @cached_property
    def eval_sets(self) -> dict[str, Batches]:
        """By metric prefix. A trainer knows one `eval` split, so each named set gets a `Stage`."""
        if not isinstance(self.spec.data.eval, dict):
            return dict.fromkeys(self.spec.data.eval_sets, self.batches)
        return {
            name: Batches(self.abstract.trainer.stage(spec, self.layout), spec, self.abstract.batch)
            for name, spec in self.spec.eval_sets().items()
        }

    @cached_property
    def step(self) -> Compiled:
        return self._executable(self.programs.step())

    @cached_property
    def evaluate(self) -> Compiled:
        return self._executable(self.programs.evaluate())

    @cached_property
    def all_finite(self) -> Compiled:
        return self._executable(self.programs.all_finite())

    def initial_model(self, compile_too: Sequence[Program] = ()) -> Model:
        """Loads the stored weights, if the job names any, and draws the others."""
        trainer, abstract = self.abstract.trainer, self.abstract.model
        loaded = trainer.load(abstract) if isinstance(trainer, LoadsWeights) else {}
        fresh = [path for path in abstract if path not in loaded]
        init = [self.programs.init(fresh)] if fresh else []
        self.precompile([*init, *compile_too])
        return loaded | (self.executables.pop("init")() if fresh else {})

    def begin(self, model: Model, previous: Carry | None) -> Carry:
        """Frees what it does not take over of `previous` first, so two carries never coexist."""
        begin = self._single_use(self.programs.begin(previous))
        used = begin.input_shardings[0][1]
        jax.tree.map(lambda array, sharding: sharding or array.delete(), previous, used)
        return begin(model, previous, self.batches.train(self.spec.first_step))

    def refill(self, model: Model, carry: Carry, next_step: int) -> Carry:
        return self._single_use(self.programs.refill())(model, carry, self.batches.train(next_step))

    def finish(self, model: Model, carry: Carry) -> Model:
        return self._single_use(self.programs.finish())(model, carry)

    def _executable(self, program: Program) -> Compiled:
        self.precompile([program])
        return self.executables[program.name]

    def _single_use(self, program: Program) -> Compiled:
        """On a TPU, an executable takes device memory for as long as it is held."""
        self.precompile([program])
        return self.executables.pop(program.name)
