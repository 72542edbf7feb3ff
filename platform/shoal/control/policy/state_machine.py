"""The coordinator's decisions, a pure function: (state, observation, now) -> (state, commands)."""

import copy
import math
from dataclasses import replace

from shoal.control.policy import messages
from shoal.control.policy.faults import Fault
from shoal.control.policy.messages import Command, Observation
from shoal.control.policy.outage import Outage
from shoal.control.policy.state import Generation, State
from shoal.control.policy.watchdog import Watchdog
from shoal.tracking import events
from shoal.worker import protocol

BLAME_S = 1.0  # an error may only be the echo of a peer's death, which is then heard within this
MAX_SKIPPED_STEPS = 5


def decide(state: State, observation: Observation, now: float) -> tuple[State, list[Command]]:
    turn = _Turn(copy.copy(state), now)
    if not turn.state.ended:
        turn.observe(observation)
    # A thousand hosts report many times a second, and the next tick is soon enough.
    if turn.state.generation and not isinstance(observation, messages.Reported):
        turn.supervise(turn.state.generation)
    if not turn.state.ended and not turn.state.generation:
        turn.proceed(heard_everything=isinstance(observation, messages.Tick))
    return turn.state, turn.commands


class _Turn:
    def __init__(self, state: State, now: float) -> None:
        self.state, self.now = state, now
        self.commands: list[Command] = []

    def observe(self, observation: Observation) -> None:
        state, generation = self.state, self.state.generation
        match observation:
            case messages.Reported(number, rank, report) if generation:
                if number == generation.number:
                    self._hear(generation, rank, report)
            case messages.SliceGranted(number):
                state.fleet = state.fleet.granted(number, self.now)
            case messages.SliceReady(number):
                state.fleet = state.fleet.ready(number, self.now)
            case messages.SliceDraining(number, cause):
                self._heed_notice(number, cause, until=math.inf)
            case messages.SliceLost():
                self._lose(observation)
            case messages.StopRequested():
                state.stopping = True
            case messages.ResizeRequested(slices):
                state.fleet = replace(state.fleet, limit=slices, hold_s=0.0)
            case messages.Paused(seconds) if generation:
                watchdog = generation.watchdog.excusing(seconds, self.now)
                state.generation = replace(generation, watchdog=watchdog)
            case messages.TookOver(_, ago_s, events.Incident() as unfinished):
                state.outage = Outage(unfinished, "relaunch", self.now - ago_s)
                self._enter("wait")
            case messages.TookOver(step, ago_s):
                cause = "the coordinator died"
                self._open_outage("preemption", cause, step, ("relaunch", self.now - ago_s))
            case events.Notice():
                self.commands.append(observation)

    def supervise(self, generation: Generation) -> None:
        """Watches a live generation, and winds it up when it should stop or move."""
        state, watchdog = self.state, generation.watchdog
        self._reserve(generation.slices)
        if generation.suspected:
            if self.now - generation.suspected.at >= BLAME_S:
                self._recover(generation, generation.suspected)
        elif hang := watchdog.verdict(state.rules.cluster.hang_timeout_s, self.now):
            self._recover(generation, Fault("failure", hang, watchdog.progressed_at))
        elif state.stopping or generation.notice or self._better_size(generation):
            idle = watchdog.phase in ("start", "connect", "restore", "compile")
            if idle and generation.step == state.committed_step:
                self._wind_up(generation)  # there is nothing to save
            elif not generation.interrupted:
                state.generation = replace(generation, interrupted=True)
                self.commands.append(messages.Interrupt())

    def proceed(self, heard_everything: bool) -> None:
        """With no live generation: ends the run, starts one, or waits."""
        state = self.state
        if state.committed_step >= state.rules.total_steps:
            self._end("finished")
        elif state.stopping:
            self._end("stopped")
        elif verdict := state.retries.verdict(state.rules.cluster):
            if heard_everything:  # killing the workers may yet show that a host was lost
                self._end("failed", verdict)
        else:
            self._reserve(())
            slices, have = state.fleet.choose(state.allowed, self.now), len(state.fleet.held)
            if slices and self.now >= state.not_before:
                self._launch(slices)
            elif state.fleet.is_short(state.allowed, self.now):
                need = f"{state.allowed.min} slices needed, each {state.rules.cluster.describe()}"
                self._show("waiting", f"Ray has {have} of the {need}")
            else:
                self._show("starting")

    # Slices

    def _better_size(self, generation: Generation) -> int | None:
        fleet, size = self.state.fleet, len(generation.slices)
        chosen = len(fleet.choose(self.state.allowed, self.now) or generation.slices)
        return chosen if chosen < size or (chosen > size and fleet.may_grow(self.now)) else None

    def _reserve(self, in_use: tuple[int, ...]) -> None:
        state = self.state
        count = max(state.fleet.wanted(state.allowed), len(in_use))
        if count != state.fleet.reserved:
            state.fleet = replace(state.fleet, reserved=count, changed_at=self.now)
            self.commands.append(messages.Reserve(count))
        if surplus := state.fleet.surplus(set(in_use)):
            state.fleet = state.fleet.without(surplus)
            self.commands += map(messages.Release, surplus)

    def _heed_notice(self, number: int, cause: str, until: float) -> None:
        state, generation = self.state, self.state.generation
        state.fleet = state.fleet.shunning(number, until)
        if generation and number in generation.slices and not generation.notice:
            state.generation = replace(generation, notice=cause)
            state.fleet = state.fleet.after_loss(self.now)

    def _lose(self, lost: messages.SliceLost) -> None:
        state, generation, outage = self.state, self.state.generation, self.state.outage
        in_use = generation is not None and lost.slice in generation.slices
        fault = Fault(lost.category, lost.cause, self.now - lost.ago_s)
        fault = replace(fault, exhausted="host") if lost.out_of_memory else fault
        state.fleet = state.fleet.without([lost.slice])
        if outage and outage.includes(lost.slice, self.now):
            if in_use:
                self._kill()
            if outage.blames_worker:
                state.retries = state.retries.correcting(fault)
                state.not_before = self.now + state.retries.back_off_s
                state.outage = outage.blaming(fault)
                self.commands.append(state.outage.incident)
        elif generation and in_use:
            self._recover(generation, fault, blames_worker=False)
        else:
            return
        state.fleet = state.fleet.after_loss(self.now)

    # Workers

    def _launch(self, slices: tuple[int, ...]) -> None:
        state, step = self.state, self.state.committed_step
        last_step = state.rules.span_after(step)[0]
        watchdog = Watchdog.start(len(slices) * state.rules.cluster.hosts_per_slice, self.now)
        state.generations += 1
        state.generation = Generation(state.generations, slices, last_step, watchdog, step)
        state.retries = state.retries.reaching(step)
        self.commands.append(
            messages.Launch(state.generations, slices, step, last_step, state.oom_retries)
        )
        self._enter("start")
        self._show("starting")

    def _hear(self, generation: Generation, rank: int, report: protocol.Report) -> None:
        state, cluster = self.state, self.state.rules.cluster
        watchdog = generation.watchdog.hear(rank, report, self.now)
        generation = state.generation = replace(generation, watchdog=watchdog)
        match report:
            case protocol.Progress(phase) if rank == 0:
                self._enter(phase)
            case events.StageStarted() | events.Measured() | events.Tabulated() | events.Profiled():
                self.commands.append(report)
            case protocol.Attempting(stage, has_fallback):
                state.generation = replace(
                    generation, fallback_stage=stage if has_fallback else None
                )
            case events.Stepped():
                self._count_step(generation, report)
            case protocol.Saved(step, last):
                self._count_save(generation, rank, step, last)
            case protocol.Damaged(step, reason):
                self._fall_back(step, reason)
            case protocol.Noticed() if rank or not generation.interrupted:  # else it was ours
                number = generation.slices[rank // cluster.hosts_per_slice]
                cause = f"the worker of rank {rank} got notice of preemption"
                self._heed_notice(number, cause, until=self.now + cluster.notice_s)
            case protocol.Exited() | protocol.Raised():
                if not (fault := Fault.of(rank, report, self.now)).may_be_secondary:
                    self._recover(generation, fault)
                elif fault.permanent or not generation.suspected:
                    state.generation = replace(generation, suspected=fault)

    def _count_step(self, generation: Generation, stepped: events.Stepped) -> None:
        state, step = self.state, stepped.step
        skipped = generation.skipped_steps + 1 if stepped.values.get("skipped") else 0
        state.generation = replace(
            generation, step=step, stepped_at=self.now, skipped_steps=skipped
        )
        state.retries = state.retries.reaching(step)
        self.commands.append(stepped)
        self._close_outage()
        self._show("running")
        if skipped >= MAX_SKIPPED_STEPS:
            cause = f"{skipped} steps in a row, up to {step}, were not finite"
            self._end("failed", f"{cause}; lower the learning rate or check the data")
        elif skipped:
            text = f"step {step} was not finite, so its update was skipped"
            self.commands.append(events.Notice(text))

    def _count_save(self, generation: Generation, rank: int, step: int, last: bool) -> None:
        state, hosts = self.state, len(generation.watchdog.ranks)
        saved = generation.saved | {(step, rank)}
        done = {pair for pair in saved if pair[0] == step}
        if len(done) < hosts:
            state.generation = replace(generation, saved=saved)
            return
        state.generation = replace(generation, saved=saved - done)
        state.checkpoints = state.rules.retained([*state.checkpoints, step])
        self.commands.append(messages.Commit(step, hosts, state.checkpoints))
        if last:
            self._wind_up(generation)

    def _wind_up(self, generation: Generation) -> None:
        """Ends a generation that has lost nothing."""
        state, size = self.state, len(generation.slices)
        self._kill()
        if state.stopping or generation.step == generation.last_step:
            return
        new_size = self._better_size(generation)
        began = "save", generation.stepped_at or self.now
        if generation.notice or not (new_size or generation.interrupted):
            cause = generation.notice or "a worker got notice of preemption"
            self._open_outage("preemption", cause, generation.step, began, generation.slices)
            return
        if (new_size or size) > size:
            state.fleet = replace(state.fleet, grown_at=self.now)
        if generation.stepped_at is not None:  # else training had not begun again
            cause = f"the run changed size from {size} to {new_size or size} slices"
            self._open_outage("resize", cause, generation.step, began)

    def _recover(self, generation: Generation, fault: Fault, blames_worker: bool = True) -> None:
        state, began = self.state, ("detect", fault.at)
        self._kill()
        self._open_outage(fault.category, fault.cause, generation.step, began, generation.slices)
        assert state.outage
        state.outage = replace(state.outage, blames_worker=blames_worker)
        # Climbing moves more to the host, so it cures a full host only where that is the device.
        curable = ("device", "host") if state.rules.cluster.accelerator == "cpu" else ("device",)
        if fault.exhausted in curable and generation.fallback_stage is not None:
            state.oom_retries += (generation.fallback_stage,)
            state.outage = replace(state.outage, blames_worker=False)
            self.commands.append(
                events.Notice("memory.mode is auto, so the run oom_retries a rung")
            )
            return
        state.retries = state.retries.adding(fault)
        state.not_before = self.now + state.retries.back_off_s
        if fault.permanent:
            self._end("failed", fault.cause)

    def _fall_back(self, step: int, reason: str) -> None:
        state = self.state
        self._kill()
        self.commands.append(events.Notice(f"skipping the damaged checkpoint {step}: {reason}"))
        state.checkpoints = tuple(kept for kept in state.checkpoints if kept < step)
        if not state.checkpoints:
            self._end("failed", "every checkpoint is damaged; restore one, or pass --fresh")

    def _kill(self) -> None:
        if self.state.generation:
            self.state.generation = None
            self.commands.append(messages.Kill())

    # The record

    def _open_outage(
        self,
        category: events.IncidentCategory,
        cause: str,
        step: int,
        began: tuple[str, float],
        slices: tuple[int, ...] = (),
    ) -> None:
        state, (phase, since) = self.state, began
        if state.outage:  # the two must not count the same seconds
            since = max(since, state.outage.since)
            self._close_outage(since)
        state.incidents += 1
        lost = max(0, step - state.committed_step)
        incident = events.Incident(state.incidents, category, cause, step, lost, 0.0, {})
        state.outage = Outage(incident, phase, since, slices, self.now).enter("wait", self.now)
        self.commands.append(state.outage.incident)

    def _close_outage(self, at: float | None = None) -> None:
        if outage := self.state.outage:
            self.commands.append(outage.end(self.state.committed_step, at or self.now))
            self.state.outage = None

    def _enter(self, phase: str) -> None:
        if self.state.outage:
            self.state.outage = self.state.outage.enter(phase, self.now)

    def _end(self, outcome: events.RunState, detail: str = "") -> None:
        self._kill()
        self._close_outage()
        self._show(outcome, detail)

    def _show(self, run_state: events.RunState, detail: str = "") -> None:
        if (shown := events.StateChanged(run_state, detail)) != self.state.shown:
            self.state.shown = shown
            self.commands.append(shown)
