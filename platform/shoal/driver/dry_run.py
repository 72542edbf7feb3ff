"""Traces the user's own code before a machine is reserved, to find its mistakes in seconds."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

import jax

from shoal import user_code
from shoal.compilation.abstract_stage import AbstractStage, model_shapes
from shoal.driver.preflight import CheckedJob
from shoal.errors import JobError, ShoalError
from shoal.job.spec import StageSpec
from shoal.parallel.layout import Layout
from shoal.patching import environment
from shoal.trainer import HasBlankExamples, ReadsData, build_trainer


def trace_user_code(checked: CheckedJob, steps_done: int, here: bool) -> None:
    """Raises `JobError` for a mistake. `here` says that the workers will share this machine."""
    job = checked.job
    # JAX reads its own variables once, so they must not be seen here.
    variables = {k: v for k, v in job.cluster.env.items() if not k.startswith(("JAX_", "XLA_"))}
    with environment(variables), _mistakes_refused(), _without_devices(job.cluster.accelerator):
        trainer = build_trainer(job)
        if isinstance(trainer, ReadsData) and not isinstance(trainer, HasBlankExamples):
            return  # its examples come from data that is not prepared yet
        shapes = model_shapes(trainer)
        left = [spec for spec in checked.specs if spec.last_step > steps_done]
        for spec in {_traced_settings(spec): spec for spec in left}.values():
            layout = Layout.of(spec, job.cluster, spec.cluster.slices.min)
            try:
                abstract = AbstractStage(trainer, shapes, spec, layout)
            except (ArithmeticError, AssertionError, LookupError, ValueError) as error:
                if here or isinstance(error, ShoalError):
                    raise
                return  # it has read an example, and the data may be on the workers alone
            _trace(abstract)


def _traced_settings(spec: StageSpec) -> str:
    return repr((spec.objective, spec.trainable_parameters_mask, spec.optimizer.name, spec.data))


def _trace(abstract: AbstractStage) -> None:
    stage, model, batch = abstract.stage, abstract.model, abstract.batch

    def step(*arguments: object) -> object:
        return stage.step(*arguments, jax.random.key(0))  # type: ignore[call-arg, arg-type]

    with abstract.on_mesh():
        jax.jit(step).trace(model, abstract.carry, (batch,) * (1 + stage.lookahead))
        if abstract.spec.data.eval_sets:
            jax.jit(stage.evaluate).trace(model, batch)


@contextmanager
def _mistakes_refused() -> Iterator[None]:
    hook, sys.breakpointhook = sys.breakpointhook, user_code.ignore_breakpoint
    try:
        yield
    except ShoalError:
        raise
    except Exception as error:
        # Flax has errors of its own. Data and devices may be only where the workers are.
        may_pass = isinstance(error, OSError | RuntimeError | ImportError | MemoryError)
        is_mistake = user_code.is_mistake(error) or not may_pass
        if is_mistake and "AbstractMesh" not in str(error) and (found := user_code.describe(error)):
            raise JobError(found) from error
    finally:
        sys.breakpointhook = hook


@contextmanager
def _without_devices(accelerator: str) -> Iterator[None]:
    """This process must not take the accelerators that the machine's own worker will need."""
    before = jax.config.jax_platforms  # type: ignore[attr-defined]
    jax.config.update("jax_platforms", before if accelerator == "cpu" else "none")
    try:
        yield
    finally:
        jax.config.update("jax_platforms", before)
