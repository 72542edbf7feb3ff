"""The coordinator's decisions, a pure function: (state, observation, now) -> (state, commands).

A run alternates between having a live generation of workers and having none. A generation ends
either by a graceful stop (save, then kill; no step is lost) or by a fault (kill, then restore).
"""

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

ROOT_CAUSE_WAIT_S = 1.0  # if an error is secondary to a peer's death, that is reported within this
MAX_SKIPPED_STEPS = 5
_BEFORE_FIRST_STEP = ("start", "connect", "restore", "compile")


def decide(state: State, observation: Observation, now: float) -> tuple[State, list[Command]]:
    """Returns the next state and the commands to carry out. `state` itself is not changed."""
    transition = _Transition(state := copy.copy(state), now)
    if not state.ended:
        transition.observe(observation)
    # A thousand hosts report many times a second, and the next tick is soon enough to supervise.
    if state.generation and not isinstance(observation, messages.Reported):
        transition.supervise(state.generation)
    if not state.ended and not state.generation:
        transition.launch_or_end(is_tick=isinstance(observation, messages.Tick))
    return state, transition.commands


class _Transition:
    """One call of `decide`: it updates its own copy of the state, and collects the commands."""

    def __init__(self, state: State, now: float) -> None:
        self.state, self.now = state, now
        self.commands: list[Command] = []

    def observe(self, observation: Observation) -> None:
        """Applies one observation to the state."""
        state, generation = self.state, self.state.generation
        match observation:
            case messages.Reported(number, rank, report):
                if generation and number == generation.number:
                    self._on_report(generation, rank, report)
            case messages.SliceGranted(number):
                state.fleet = state.fleet.granted(number, self.now)
            case messages.SliceReady(number):
                state.fleet = state.fleet.ready(number, self.now)
            case messages.SliceDraining(number, cause):
                self._on_preemption(number, cause, cordon_until=math.inf)
            case messages.SliceLost():
                self._on_slice_lost(observation)
            case messages.StopRequested():
                state.stopping = True
            case messages.ResizeRequested(slices):
                state.fleet = replace(state.fleet, limit=slices, cooldown_s=0.0)
            case messages.Paused(seconds) if generation:
                watchdog = generation.watchdog.extended(seconds, self.now)
                state.generation = replace(generation, watchdog=watchdog)
            case messages.TookOver(_, ago_s, events.Incident() as unfinished):
                state.outage = Outage(unfinished, "relaunch", self.now - ago_s)
                self._enter_phase("wait")
            case messages.TookOver(step, ago_s):
                cause = "the coordinator died"
                self._open_outage("preemption", cause, step, "relaunch", self.now - ago_s)
            case events.Notice():
                self.commands.append(observation)

    def supervise(self, generation: Generation) -> None:
        """With a live generation: recovers from a fault or a hang, or begins a graceful stop."""
        state, watchdog = self.state, generation.watchdog
        self._update_reservation(generation.slices)
        if generation.suspected:
            if self.now - generation.suspected.at >= ROOT_CAUSE_WAIT_S:
                self._on_fault(generation, generation.suspected)
        elif hang := watchdog.hang(state.rules.cluster.hang_timeout_s, self.now):
            self._on_fault(generation, Fault("failure", hang, watchdog.progressed_at))
        elif state.stopping or generation.preemption or self._better_size(generation):
            self._begin_graceful_stop(generation)

    def launch_or_end(self, is_tick: bool) -> None:
        """With no live generation: ends the run, launches a generation, or waits."""
        state = self.state
        if state.committed_step >= state.rules.total_steps:
            self._end("finished")
        elif state.stopping:
            self._end("stopped")
        elif reason := state.retries.exceeded(state.rules.cluster):
            if is_tick:  # until then, a lost host may still turn out to be the cause
                self._end("failed", reason)
        else:
            self._update_reservation(())
            slices, held = state.fleet.choose(state.allowed, self.now), len(state.fleet.held)
            if slices and self.now >= state.not_before:
                self._launch(slices)
            elif state.fleet.is_short(state.allowed, self.now):
                need = f"{state.allowed.min} slices needed, each {state.rules.cluster.describe()}"
                self._set_run_state("waiting", f"Ray has {held} of the {need}")
            else:
                self._set_run_state("starting")

    # Slices

    def _better_size(self, generation: Generation) -> int | None:
        """Returns the number of slices to resize to, if the generation should resize."""
        fleet, size = self.state.fleet, len(generation.slices)
        chosen = len(fleet.choose(self.state.allowed, self.now) or generation.slices)
        return chosen if chosen < size or (chosen > size and fleet.may_grow(self.now)) else None

    def _update_reservation(self, in_use: tuple[int, ...]) -> None:
        state = self.state
        count = max(state.fleet.wanted(state.allowed), len(in_use))
        if count != state.fleet.reserved:
            state.fleet = replace(state.fleet, reserved=count, changed_at=self.now)
            self.commands.append(messages.Reserve(count))
        if surplus := state.fleet.surplus(set(in_use)):
            state.fleet = state.fleet.without(surplus)
            self.commands += map(messages.Release, surplus)

    def _on_preemption(self, number: int, cause: str, cordon_until: float) -> None:
        """Cordons a slice that got a preemption notice. `supervise` then stops its workers."""
        state, generation = self.state, self.state.generation
        state.fleet = state.fleet.cordoned(number, cordon_until)
        if generation and number in generation.slices and not generation.preemption:
            state.generation = replace(generation, preemption=cause)
            state.fleet = state.fleet.after_loss(self.now)

    def _on_slice_lost(self, lost: messages.SliceLost) -> None:
        state, generation, outage = self.state, self.state.generation, self.state.outage
        in_use = generation is not None and lost.slice in generation.slices
        fault = Fault(lost.category, lost.cause, self.now - lost.ago_s)
        fault = replace(fault, exhausted="host") if lost.out_of_memory else fault
        state.fleet = state.fleet.without([lost.slice])
        if outage and outage.includes(lost.slice, self.now):
            if in_use:
                self._kill()
            if outage.provisional:  # a worker was blamed, but this loss is the root cause
                state.retries = state.retries.with_root_cause(fault)
                state.not_before = self.now + state.retries.backoff_s
                state.outage = outage.with_root_cause(fault)
                self.commands.append(state.outage.incident)
        elif generation and in_use:
            self._on_fault(generation, fault, provisional=False)
        else:
            return
        state.fleet = state.fleet.after_loss(self.now)

    # Workers' reports

    def _on_report(self, generation: Generation, rank: int, report: protocol.Report) -> None:
        state, cluster = self.state, self.state.rules.cluster
        watchdog = generation.watchdog.on_report(rank, report, self.now)
        generation = state.generation = replace(generation, watchdog=watchdog)
        match report:
            case protocol.Progress(phase) if rank == 0:
                self._enter_phase(phase)
            case (
                events.StageStarted()
                | events.Measured()
                | events.Tabulated()
                | events.Profiled()
                | events.Notice()
            ):
                self.commands.append(report)
            case protocol.Attempting(stage, has_fallback):
                fallback_stage = stage if has_fallback else None
                state.generation = replace(generation, fallback_stage=fallback_stage)
            case events.Stepped():
                self._on_step(generation, report)
            case protocol.Saved():
                self._on_save(generation, rank, report)
            case protocol.Damaged(step, reason):
                self._on_damaged_checkpoint(step, reason)
            # `Interrupt` reaches rank 0 as a notice too, and that one is no preemption.
            case protocol.Noticed() if rank or not generation.interrupted:
                number = generation.slices[rank // cluster.hosts_per_slice]
                cause = f"the worker of rank {rank} got notice of preemption"
                self._on_preemption(number, cause, cordon_until=self.now + cluster.notice_s)
            case protocol.Exited() | protocol.Raised():
                if not (fault := Fault.of(rank, report, self.now)).may_be_secondary:
                    self._on_fault(generation, fault)
                elif fault.permanent or not generation.suspected:
                    state.generation = replace(generation, suspected=fault)

    def _on_step(self, generation: Generation, stepped: events.Stepped) -> None:
        state, step = self.state, stepped.step
        skipped = generation.skipped_steps + 1 if stepped.values.get("skipped") else 0
        state.generation = replace(
            generation, step=step, stepped_at=self.now, skipped_steps=skipped
        )
        state.retries = state.retries.after_step(step)
        self.commands.append(stepped)
        self._close_outage()
        self._set_run_state("running")
        if skipped >= MAX_SKIPPED_STEPS:
            cause = f"{skipped} steps in a row, up to {step}, were not finite"
            self._end("failed", f"{cause}; lower the learning rate or check the data")
        elif skipped:
            text = f"step {step} was not finite, so its update was skipped"
            self.commands.append(events.Notice(text))

    def _on_save(self, generation: Generation, rank: int, report: protocol.Saved) -> None:
        """Commits a checkpoint once every rank has saved its part."""
        state, hosts = self.state, len(generation.watchdog.ranks)
        step, last = report.step, report.last
        saved = generation.saved | {(step, rank, report.checksum)}
        done = {pair for pair in saved if pair[0] == step}
        if len(done) < hosts:
            state.generation = replace(generation, saved=saved)
            return
        state.generation = replace(generation, saved=saved - done)
        state.checkpoints = state.rules.retained([*state.checkpoints, step])
        self.commands.append(
            messages.Commit(step, tuple(c for *_, c in sorted(done)), state.checkpoints)
        )
        if last:
            self._finish_graceful_stop(generation)

    def _on_damaged_checkpoint(self, step: int, reason: str) -> None:
        state = self.state
        self._kill()
        self.commands.append(events.Notice(f"skipping the damaged checkpoint {step}: {reason}"))
        state.checkpoints = tuple(kept for kept in state.checkpoints if kept < step)
        if not state.checkpoints:
            self._end("failed", "every checkpoint is damaged; restore one, or pass --fresh")

    # Starting and ending a generation

    def _launch(self, slices: tuple[int, ...]) -> None:
        state, step = self.state, self.state.committed_step
        last_step = state.rules.span_after(step)[0]
        watchdog = Watchdog.start(len(slices) * state.rules.cluster.hosts_per_slice, self.now)
        state.generations += 1
        state.generation = Generation(state.generations, slices, last_step, watchdog, step)
        state.retries = state.retries.after_step(step)
        self.commands.append(
            messages.Launch(state.generations, slices, step, last_step, state.oom_retries)
        )
        self._enter_phase("start")
        self._set_run_state("starting")

    def _begin_graceful_stop(self, generation: Generation) -> None:
        """Asks the workers to save and stop, or ends them at once if they have nothing to save."""
        state = self.state
        starting = generation.watchdog.phase in _BEFORE_FIRST_STEP
        if starting and generation.step == state.committed_step:
            self._finish_graceful_stop(generation)
        elif not generation.interrupted:
            state.generation = replace(generation, interrupted=True)
            self.commands.append(messages.Interrupt())

    def _finish_graceful_stop(self, generation: Generation) -> None:
        """Ends a generation whose steps are all saved, and records a preemption or a resize."""
        state, size, step = self.state, len(generation.slices), generation.step
        self._kill()
        if state.stopping or step == generation.last_step:
            return
        new_size, since = self._better_size(generation), generation.stepped_at or self.now
        if generation.preemption or not (new_size or generation.interrupted):
            cause = generation.preemption or "a worker got notice of preemption"
            self._open_outage("preemption", cause, step, "save", since, generation.slices)
            return
        if (new_size or size) > size:
            state.fleet = replace(state.fleet, grown_at=self.now)
        if generation.stepped_at is not None:  # otherwise no training was interrupted
            cause = f"the run changed size from {size} to {new_size or size} slices"
            self._open_outage("resize", cause, step, "save", since)

    def _on_fault(self, generation: Generation, fault: Fault, provisional: bool = True) -> None:
        """Kills the generation. `provisional`: a lost slice may yet prove to be the root cause."""
        state, step = self.state, generation.step
        self._kill()
        self._open_outage(fault.category, fault.cause, step, "detect", fault.at, generation.slices)
        if self._retry_with_less_memory(generation, fault):
            return
        assert state.outage
        state.outage = replace(state.outage, provisional=provisional)
        state.retries = state.retries.after_fault(fault)
        state.not_before = self.now + state.retries.backoff_s
        if fault.permanent:
            self._end("failed", fault.cause)

    def _retry_with_less_memory(self, generation: Generation, fault: Fault) -> bool:
        """Returns whether `memory.mode: auto` handles the fault, outside the retry budget."""
        # Smaller settings offload to the host, so they relieve a host only if it is the device.
        on_cpu = self.state.rules.cluster.accelerator == "cpu"
        curable = fault.exhausted == "device" or (fault.exhausted == "host" and on_cpu)
        if not curable or generation.fallback_stage is None:
            return False
        self.state.oom_retries += (generation.fallback_stage,)
        text = "the stage ran out of memory; retrying with a smaller memory setting"
        self.commands.append(events.Notice(f"{text}, since memory.mode is auto"))
        return True

    def _kill(self) -> None:
        if self.state.generation:
            self.state.generation = None
            self.commands.append(messages.Kill())

    # Incidents and the run's state, for the journal

    def _open_outage(
        self,
        category: events.IncidentCategory,
        cause: str,
        step: int,
        phase: str,
        since: float,
        slices: tuple[int, ...] = (),
    ) -> None:
        """Records an incident, whose downtime from `since` until now was spent in `phase`."""
        state = self.state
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

    def _enter_phase(self, phase: str) -> None:
        if self.state.outage:
            self.state.outage = self.state.outage.enter(phase, self.now)

    def _end(self, outcome: events.RunState, detail: str = "") -> None:
        self._kill()
        self._close_outage()
        self._set_run_state(outcome, detail)

    def _set_run_state(self, run_state: events.RunState, detail: str = "") -> None:
        if (change := events.StateChanged(run_state, detail)) != self.state.published:
            self.state.published = change
            self.commands.append(change)
