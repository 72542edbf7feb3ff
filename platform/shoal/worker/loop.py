"""One generation's work: take up the state, then train stage after stage."""

import time
from collections.abc import Callable
from functools import partial

import jax
import numpy as np

from shoal.checkpoint.timer import SaveClock
from shoal.compilation.abstract_stage import model_shapes, shardings
from shoal.compilation.cache import Executables
from shoal.compilation.programs import Programs
from shoal.errors import RunFailed
from shoal.job.schema import Job
from shoal.job.spec import StageSpec
from shoal.parallel.layout import Layout
from shoal.planning.auto_memory import MemoryPlanner
from shoal.planning.mesh_summary import describe_mesh
from shoal.rundir.directory import RunDirectory
from shoal.tracking.events import Measured, StageStarted
from shoal.trainer import Carry, Model, Refills, Trainer, build_trainer, count_parameters
from shoal.worker import distributed
from shoal.worker.channel import Channel, exhausted_memory
from shoal.worker.checkpointer import Checkpoints
from shoal.worker.memory.meter import release_freed, release_programs, room_on_every_host
from shoal.worker.memory.report import StageMemory
from shoal.worker.peak_flops import host_flops, peak_flops
from shoal.worker.preemption import on_notice
from shoal.worker.profiler import Tracer
from shoal.worker.protocol import Assignment, Attempting, Noticed
from shoal.worker.reporter import StepReporter


def preload(job: Job) -> Model:
    """What a fork server can do ahead for its workers. Returns the model's shapes."""
    import shoal.data.examples  # noqa: F401

    jax.config.update("jax_platforms", "none")  # a device would not survive the fork
    host_flops()
    return model_shapes(build_trainer(job))


def train(assignment: Assignment, shapes: Model | None, channel: Channel) -> None:
    channel.enter("connect")
    distributed.connect(assignment)
    on_notice(lambda: channel.send(Noticed()))
    channel.enter("restore")
    # Made anew, since it may hold files or connections.
    trainer = build_trainer(assignment.job)
    _Generation(assignment, trainer, shapes or model_shapes(trainer), channel).run()


class _Generation:
    def __init__(
        self, assignment: Assignment, trainer: Trainer, shapes: Model, channel: Channel
    ) -> None:
        self._assignment, self._trainer, self._channel = assignment, trainer, channel
        directory = self._directory = RunDirectory(assignment.job.run_dir)
        peers = self._peers = distributed.Peers(channel)
        check_turn = partial(assignment.lease.check_generation, assignment.generation)
        self._checkpoints = Checkpoints(directory.checkpoints, check_turn, channel, peers)
        self._executables = Executables(directory.executables, assignment.launch_token, peers)
        self._clock = SaveClock(assignment.job.checkpoint.every_seconds, peers.from_rank_0)
        self._shapes = shapes
        self._specs = [s.model_copy(update={"data_root": directory.data}) for s in assignment.specs]
        self._step = assignment.restore_step
        self._model: Model = {}
        self._carry: Carry = {}

    def run(self) -> None:
        if self._step and not self._checkpoints.verify(self._step):
            return
        for spec in self._specs:
            if spec.last_step > self._step:
                if not self._run_stage(spec):
                    break
                release_programs()
        self._checkpoints.wait()

    def _run_stage(self, spec: StageSpec) -> bool:
        attempts = self._attempts(spec)
        self._channel.send(Attempting(spec.index, has_fallback=len(attempts) > 1))
        programs = self._programs(attempts[0])
        memory = StageMemory(programs, self._channel, self._peers)
        try:
            restores = 0 < self._step == self._assignment.restore_step
            self._take_up(programs)
            memory.note("restore" if restores else "init", (self._model, self._carry))
            self._compile(programs)
            memory.note("compile", None)
            return self._train(programs, memory)
        except Exception as error:
            if exhausted_memory(error):
                error.add_note(memory.breakdown())
            raise

    def _train(self, programs: Programs, memory: StageMemory) -> bool:
        """Runs to the stage's end, or to an agreed stop. Returns whether to go on."""
        spec, channel, first = programs.spec, self._channel, self._step + 1
        self._clock.restart(self._step)
        job, windows = self._assignment.job, programs.batches.windows(first)
        with StepReporter(programs, channel, peak_flops(job.cluster)) as reporter:
            tracer = Tracer(job.tracking.trace_steps, self._directory, reporter.drain)
            for step in range(first, spec.last_step + 1):
                channel.enter("step")
                tracer.before(step)
                started_at = time.perf_counter()
                batches = next(windows)
                channel.mark()
                self._model, self._carry, metrics = programs.step(
                    self._model, self._carry, batches, np.int32(step)
                )
                self._step = step

                last = self._peers.all_stop_here() or step == self._assignment.last_step
                evaluate, save = self._evaluation_due(spec), last or self._save_due(spec)
                reporter.add(step, metrics, started_at)
                if evaluate or save or step == first:
                    reporter.drain()
                    reporter.tabulate(step, metrics)
                    memory.report(step, self._model, self._carry)
                if evaluate:  # before the save, so that no restore can skip it
                    self._evaluate(programs)
                if save:
                    self._save(programs, last, partial(memory.note, "save", None))
                tracer.after(step, last or step == spec.last_step)
                if last:
                    return False
        return True

    def _take_up(self, programs: Programs) -> None:
        """Gets the model and carry: fresh, from the middle of this stage, or from the last one."""
        spec = programs.spec
        if self._step >= spec.first_step:
            self._bring_state(programs)
            if isinstance(programs.stage, Refills):
                self._channel.enter("compile")
                self._carry = programs.refill(self._model, self._carry, self._step + 1)
        elif spec.index == 0:
            self._model = programs.initial_model()
            self._carry = programs.begin(self._model, None)
        else:
            # The stage before ends on this one's mesh: its own may not fit today's slices.
            before = self._specs[spec.index - 1]
            memory = before.memory.model_copy(update={"reshard_after_forward": True})  # suits any
            before = before.model_copy(update={"mesh": spec.mesh, "memory": memory})
            ending = self._programs(self._attempts(before)[0])
            self._bring_state(ending)
            self._channel.enter("compile")
            self._model = ending.finish(self._model, self._carry)
            self._carry = programs.begin(self._model, self._carry)

    def _bring_state(self, programs: Programs) -> None:
        wanted = programs.model, programs.carry
        if self._step == self._assignment.restore_step:
            self._model, self._carry = self._checkpoints.restore(self._step, *wanted)
        else:
            arrays, tree = jax.tree.flatten((self._model, self._carry))
            self._model, self._carry = {}, {}  # so that each array is freed once it has moved
            for n, place in enumerate(jax.tree.leaves(shardings(wanted))):
                arrays[n] = jax.block_until_ready(jax.device_put(arrays[n], place))
            self._model, self._carry = jax.tree.unflatten(tree, arrays)

    def _compile(self, programs: Programs) -> None:
        self._channel.enter("compile")
        if jax.process_index() == 0:
            parameters = count_parameters(self._trainer, programs.model)
            trained, spec = programs.stage.trainable_parameters, programs.spec
            rung = f"{spec.memory}, micro-batches of {programs.layout.microbatch_size}"
            mesh, found = (
                str(programs.layout),
                describe_mesh(programs, self._assignment.job.cluster),
            )
            picture = {key: found[key] for key in ("axes", "hosts")}
            self._channel.send(StageStarted(spec.name, mesh, parameters, trained, rung, picture))
        _ = programs.step
        release_freed()

    def _evaluate(self, programs: Programs) -> None:
        self._channel.enter("compile")
        program, parts = programs.evaluate, []
        for number in range(programs.spec.data.eval_batches):
            self._channel.enter("evaluate")
            parts.append(jax.device_get(program(self._model, programs.batches.eval(number))))
        sums = jax.tree.map(lambda *arrays: np.sum(arrays, 0, dtype=np.float64), *parts)
        if jax.process_index() == 0:
            values = {name: float(value) for name, value in programs.stage.summarise(sums).items()}
            self._channel.send(Measured(self._step, programs.spec.name, values))

    def _save(self, programs: Programs, last: bool, once_copied: Callable[[], None]) -> None:
        self._channel.enter("save")
        if not programs.all_finite(self._model, self._carry):
            self._checkpoints.wait()
            raise RunFailed(
                f"the state after step {self._step} is not finite, so it is not saved; "
                "lower the learning rate and run again"
            )
        self._checkpoints.save(self._step, self._model, self._carry, last, once_copied)
        self._clock.restart(self._step)

    def _evaluation_due(self, spec: StageSpec) -> bool:
        return spec.data.eval is not None and self._due(spec, spec.data.eval_every_steps)

    def _save_due(self, spec: StageSpec) -> bool:
        settings = self._assignment.job.checkpoint
        by_steps = self._due(spec, settings.every_steps, settings.keep_every)
        return by_steps or self._clock.is_due(self._step)

    def _due(self, spec: StageSpec, *periods: int | None) -> bool:
        return self._step == spec.last_step or any(p and self._step % p == 0 for p in periods)

    def _attempts(self, spec: StageSpec) -> list[StageSpec]:
        """The stage as it runs now, and as it would after each out-of-memory failure."""
        if spec.memory.mode != "auto":
            return [spec]
        given, cluster = self._assignment, self._assignment.job.cluster
        self._channel.enter("compile")
        self._bring_data(spec)
        room = room_on_every_host(cluster, given.node, self._peers)
        attempts = MemoryPlanner(self._trainer, self._shapes, cluster, given.slices, room).attempts(
            spec
        )
        return attempts[given.oom_retries.count(spec.index) :] or attempts[-1:]

    def _bring_data(self, spec: StageSpec) -> None:
        for draw in (draw for draws in spec.draws.values() for draw in draws):
            self._directory.bring_data(draw.fingerprint)

    def _programs(self, spec: StageSpec) -> Programs:
        self._bring_data(spec)
        layout = Layout.of(spec, self._assignment.job.cluster, self._assignment.slices)
        return Programs(self._trainer, self._shapes, spec, layout, jax.devices(), self._executables)
