"""One worker's life: it joins the others, gets the state, and trains stage after stage."""

import gc
from contextlib import suppress
from functools import partial

import jax

from shoal.checkpoint.timer import SaveTimer
from shoal.compilation.abstract_stage import model_shapes, shardings
from shoal.errors import MissingInput
from shoal.job.schema import Job
from shoal.job.spec import StageSpec
from shoal.planning.mesh_summary import describe_mesh
from shoal.pretrained.pins import Pins
from shoal.rundir.directory import RunDirectory
from shoal.tracking.events import StageStarted
from shoal.trainer import FreezesArrays, Model, Refills, Trainer, build_trainer, count_parameters
from shoal.worker import distributed
from shoal.worker.channel import Channel, exhausted_memory
from shoal.worker.checkpointer import CheckpointDamaged, Checkpointer
from shoal.worker.compiled_stage import CompiledStage
from shoal.worker.loop import Services, StepLoop, TrainState
from shoal.worker.memory.meter import release_freed
from shoal.worker.memory.report import StageMemory
from shoal.worker.peak_flops import host_flops
from shoal.worker.peers import Peers
from shoal.worker.preemption import on_preemption_notice
from shoal.worker.protocol import Assignment, Attempting, Noticed
from shoal.worker.stages import PlannedStage, Stages


def preload(job: Job) -> Model:
    """Does what a fork server can do ahead for all its workers. Returns the model's shapes."""
    import shoal.data.examples  # noqa: F401

    jax.config.update("jax_platforms", "none")  # a device would not survive the fork
    host_flops()
    with Pins(RunDirectory(job.run_dir)):
        return model_shapes(build_trainer(job))


def train(assignment: Assignment, shapes: Model | None, channel: Channel) -> None:
    channel.enter("connect")
    distributed.connect(assignment)
    on_preemption_notice(lambda: channel.send(Noticed()))
    channel.enter("restore")
    with Pins(RunDirectory(assignment.job.run_dir)):
        trainer = build_trainer(assignment.job)  # anew, since it may hold files or connections
        _Generation(assignment, trainer, shapes or model_shapes(trainer), channel).run()


def _initial_model(stage: CompiledStage) -> Model:
    try:
        return stage.initial_model([stage.programs.begin(None), *stage.loop_programs()])
    except MissingInput as error:  # the launch did find the weights, so another try may too
        raise OSError(str(error)) from error


class _Generation:
    def __init__(
        self, assignment: Assignment, trainer: Trainer, shapes: Model, channel: Channel
    ) -> None:
        self._assignment, self._channel = assignment, channel
        self._peers = peers = Peers("main", channel.mark)
        self._stages = Stages(assignment, trainer, shapes, peers)
        self._state = TrainState(assignment.restore_step)
        folder = RunDirectory(assignment.job.run_dir).checkpoints
        self._checkpointer = Checkpointer(
            folder, assignment.lease, assignment.generation, channel, peers
        )
        timer = SaveTimer(assignment.job.checkpoint.every_seconds, peers.broadcast)
        self._services = Services(assignment, channel, self._checkpointer, timer)

    def run(self) -> None:
        with suppress(CheckpointDamaged):
            for spec in self._stages.assigned:
                if not self._run_stage(spec):
                    break
                gc.collect()  # the stage's executables, which on a TPU lie on the device
        self._checkpointer.wait()

    def _run_stage(self, spec: StageSpec) -> bool:
        """Returns whether to go on with the next stage."""
        state, channel = self._state, self._channel
        if not self._is_in_checkpoint:
            channel.enter("compile")
        planned = self._stages.plan(spec)
        channel.send(Attempting(spec.index, planned.has_fallback))
        stage, memory = planned.stage, StageMemory(planned.stage, channel, self._peers)
        try:
            phase = "restore" if self._is_in_checkpoint else "init"
            self._announce(stage)
            self._init_or_restore(planned)
            frozen = stage.stage.frozen_arrays if isinstance(stage.stage, FreezesArrays) else ()
            self._checkpointer.freeze(frozen)
            memory.note(phase, (state.model, state.carry))
            channel.enter("compile")
            stage.precompile([stage.programs.step()])
            release_freed()
            memory.note("compile", None)
            loop = StepLoop(stage, state, memory, self._services)
            return loop.run(once_warm=partial(self._stages.compile_ahead, spec))
        except Exception as error:
            if exhausted_memory(error):
                error.add_note(memory.breakdown())
            raise

    def _init_or_restore(self, planned: PlannedStage) -> None:
        """Gets the model and carry: from the previous stage, from within this one, or anew."""
        state, (stage, previous, _) = self._state, planned
        if previous:
            self._place_state(previous)
            self._channel.enter("compile")
            self._stages.compile_transition(planned)
            state.model = previous.finish(state.model, state.carry)
            state.carry = stage.begin(state.model, state.carry)
        elif state.step:
            self._place_state(stage)
            if isinstance(stage.stage, Refills):
                self._channel.enter("compile")
                state.carry = stage.refill(state.model, state.carry, state.step + 1)
        else:
            state.model = _initial_model(stage)
            state.carry = stage.begin(state.model, None)

    @property
    def _is_in_checkpoint(self) -> bool:
        """Whether the state is yet to be restored."""
        return 0 < self._state.step == self._assignment.restore_step

    def _place_state(self, stage: CompiledStage) -> None:
        """Restores or reshards the state onto the stage's mesh."""
        state, wanted = self._state, (stage.abstract.model, stage.abstract.carry)
        if self._is_in_checkpoint:
            state.model, state.carry = self._checkpointer.restore(state.step, *wanted)
            return
        arrays, tree = jax.tree.flatten((state.model, state.carry))
        state.model, state.carry = {}, {}  # so that each array is freed once it has moved
        for n, sharding in enumerate(jax.tree.leaves(shardings(wanted))):
            arrays[n] = jax.block_until_ready(jax.device_put(arrays[n], sharding))
        state.model, state.carry = jax.tree.unflatten(tree, arrays)

    def _announce(self, stage: CompiledStage) -> None:
        if jax.process_index() != 0:
            return
        spec, layout, abstract = stage.spec, stage.layout, stage.abstract
        mesh = describe_mesh(abstract, self._assignment.job.cluster)
        started = StageStarted(
            stage=spec.name,
            mesh=str(layout),
            parameters=count_parameters(abstract.trainer, abstract.model),
            trainable_parameters=stage.stage.trainable_parameters,
            memory=f"{spec.memory}, micro-batches of {layout.microbatch_size}",
            geography={key: mesh[key] for key in ("axes", "hosts")},
        )
        self._channel.send(started)
