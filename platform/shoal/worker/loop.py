"""The step loop of one stage, with its evaluations, snapshots and checkpoints."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import jax
import numpy as np

from shoal.checkpoint.timer import SaveTimer
from shoal.errors import RunFailed
from shoal.rundir.directory import RunDirectory
from shoal.tracking.events import Measured
from shoal.trainer import Carry, Metrics, Model
from shoal.worker.channel import Channel
from shoal.worker.checkpointer import Checkpointer
from shoal.worker.compiled_stage import CompiledStage
from shoal.worker.memory.report import StageMemory
from shoal.worker.pace import PaceMeter
from shoal.worker.peak_flops import peak_flops
from shoal.worker.profiler import Profiler
from shoal.worker.protocol import Assignment
from shoal.worker.reporter import StepReporter
from shoal.worker.snapshots.snapshotter import Snapshotter


@dataclass
class TrainState:
    step: int  # the latest that was started; JAX runs it asynchronously
    model: Model = field(default_factory=dict)
    carry: Carry = field(default_factory=dict)


class Services(NamedTuple):
    """What all the stages of a generation share."""

    assignment: Assignment
    channel: Channel
    checkpointer: Checkpointer
    save_timer: SaveTimer
    snapshots: Snapshotter
    all_stop: Callable[[int], bool]  # takes the steps trained, and is true on all ranks at once


class StepLoop:
    def __init__(
        self, stage: CompiledStage, state: TrainState, memory: StageMemory, services: Services
    ) -> None:
        self._stage, self._spec, self._state, self._memory = stage, stage.spec, state, memory
        self._assignment, self._channel, self._checkpointer = services[:3]
        self._save_timer, self._snapshots = services.save_timer, services.snapshots
        self._all_stop = services.all_stop
        self._job = job = self._assignment.job
        self._reporter = StepReporter(stage, self._channel, peak_flops(job.cluster))
        directory = RunDirectory(job.run_dir)
        self._profiler = Profiler(job.tracking.trace_steps, directory, self._reporter.drain)
        self._pace = PaceMeter(self._reporter.drain)

    def run(self, once_warm: Callable[[], None], unsaved_s: float) -> bool:
        """Trains to the stage's end, or to an agreed stop. Returns whether to go on after it."""
        state, channel, first = self._state, self._channel, self._state.step + 1
        windows = self._stage.batches.windows(first)
        self._save_timer.restart(state.step, unsaved_s)
        with self._reporter as reporter:
            for step in range(first, self._spec.last_step + 1):
                channel.enter("step")
                self._profiler.before(step)
                started_at, batches = time.perf_counter(), next(windows)
                channel.mark()
                state.model, state.carry, metrics = self._stage.step(
                    state.model, state.carry, batches, np.int32(step)
                )
                state.step = step
                stops = self._all_stop(step - self._assignment.restore_step)
                last = stops or step == self._assignment.last_step
                evaluate, save = self._evaluation_is_due(), last or self._save_is_due()
                snapshot = self._snapshots.is_due(step)
                reporter.add(step, metrics, started_at, self._snapshots.wait if snapshot else None)
                if snapshot:
                    jax.block_until_ready(metrics)
                    channel.enter("snapshot")  # the report may wait for the one before
                if evaluate or save or step == first:
                    self._report_in_full(metrics)
                if step == first and not last:
                    once_warm()
                if evaluate:  # before the state is kept, so that no restore can skip it
                    self._evaluate()
                if snapshot:
                    self._snapshot(last)
                if save:
                    self.save(last)
                if pace := self._pace.after_step(self._stage.batches.waited_s):
                    channel.send(pace)
                self._profiler.after(step, last or step == self._spec.last_step, channel)
                if last:
                    return False
        return True

    def save(self, last: bool) -> None:
        state = self._state
        if not self._is_finite():
            self._checkpointer.wait()
            raise RunFailed(
                f"the state after step {state.step} is not finite, so it is not saved; "
                "lower the learning rate and run again"
            )
        self._channel.enter("save")
        once_copied = partial(self._memory.note, "save", None)
        self._checkpointer.save(state.step, state.model, state.carry, last, once_copied)
        self._save_timer.restart(state.step)

    def _snapshot(self, last: bool) -> None:
        state = self._state
        self._reporter.drain()
        arrays = state.model, state.carry
        self._snapshots.take(state.step, arrays, self._reporter.step_s, self._is_finite)
        if last:  # this process is ended as soon as it has saved
            self._snapshots.wait()

    def _is_finite(self) -> bool:
        self._channel.enter("compile")
        all_finite = self._stage.all_finite
        self._channel.enter("step")  # a collective that hangs may spin, which is no progress
        return bool(all_finite(self._state.model, self._state.carry))

    def _report_in_full(self, metrics: Metrics) -> None:
        self._reporter.drain()
        self._reporter.tabulate(self._state.step, metrics)
        self._memory.report(self._state.step, self._state.model, self._state.carry)

    def _evaluate(self) -> None:
        for prefix, batches in self._stage.eval_sets.items():
            self._channel.enter("compile")
            evaluate, parts = self._stage.evaluate, []
            for number in range(self._spec.data.eval_batches):
                self._channel.enter("evaluate")
                parts.append(jax.device_get(evaluate(self._state.model, batches.eval(number))))
            sums = jax.tree.map(lambda *arrays: np.sum(arrays, 0, dtype=np.float64), *parts)
            if jax.process_index() == 0:
                metrics = self._stage.stage.summarise(sums)
                values = {_of_set(prefix, name): float(value) for name, value in metrics.items()}
                self._channel.send(Measured(self._state.step, self._spec.name, values))

    def _evaluation_is_due(self) -> bool:
        data = self._spec.data
        return bool(data.eval_sets) and self._is_due(data.eval_every_steps)

    def _save_is_due(self) -> bool:
        settings = self._job.checkpoint
        by_steps = self._is_due(settings.every_steps, settings.keep_every)
        return by_steps or self._save_timer.is_due(self._state.step)

    def _is_due(self, *periods: int | None) -> bool:
        step = self._state.step
        return step == self._spec.last_step or any(p and step % p == 0 for p in periods)


def _of_set(prefix: str, metric: str) -> str:
    """For the set `eval/code`, `eval/loss` becomes `eval/code/loss`."""
    return metric if prefix == "eval" else f"{prefix}/{metric.removeprefix('eval/')}"
