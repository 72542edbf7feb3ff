"""The coordinator's decisions, as a pure function: (state, observation, now) -> (state, commands).

A generation is one set of workers joined into one JAX program. It is never repaired: after any
fault all of it is killed, and the next starts from the newest committed checkpoint.
"""

import copy
import signal
from dataclasses import dataclass, replace
from typing import Literal

from shoal import messages
from shoal.control import signals
from shoal.control.outage import Outage
from shoal.control.rules import Rules
from shoal.control.signals import Command, Observation
from shoal.control.watchdog import Watchdog
from shoal.job.schema import Slices
from shoal.tracking import events

SETTLE_S = 3.0  # slices that arrive together should cause one start, not one each
PATIENCE_S = 10.0  # hosts take some seconds to answer even when Ray has room for them
BLAME_S = 1.0  # an error may only be the echo of a peer's death, which is then heard within this
MAX_BACKOFF_S = 60.0
MAX_SKIPPED_STEPS = 5


@dataclass(frozen=True)
class Fault:
    category: Literal["preemption", "failure"]
    cause: str
    at: float
    permanent: bool = False


@dataclass(frozen=True)
class Generation:
    number: int
    slices: tuple[int, ...]
    last_step: int
    watchdog: Watchdog
    step: int  # the latest finished
    saved: frozenset[tuple[int, int]] = frozenset()  # (step, rank), until all ranks have the step
    interrupted: bool = False
    suspected: Fault | None = None


@dataclass
class State:
    """Every field holds an immutable value, so a shallow copy is a snapshot."""

    rules: Rules
    checkpoints: tuple[int, ...] = ()  # committed, ascending
    incidents: int = 0
    shown: events.StateChanged = events.StateChanged("starting")  # noqa: RUF009

    reserved: int = 0
    ready: tuple[int, ...] = ()
    changed_at: float = 0.0  # when a slice was last asked for, or arrived
    size_limit: int | None = None
    stopping: bool = False

    generation: Generation | None = None
    generations: int = 0
    outage: Outage | None = None
    not_before: float = 0.0

    furthest_step: int = 0
    faults: tuple[str, ...] = ()  # the categories of those since the run last got further
    skipped_steps: int = 0

    @property
    def committed_step(self) -> int:
        return max(self.checkpoints, default=0)

    @property
    def ended(self) -> bool:
        return self.shown.state in events.ENDED


def decide(state: State, observation: Observation, now: float) -> tuple[State, list[Command]]:
    turn = _Turn(copy.copy(state), now)
    if not turn.state.ended:
        turn.observe(observation)
    if not turn.state.ended and turn.state.generation:
        turn.supervise(turn.state.generation)
    if not turn.state.ended and not turn.state.generation:
        turn.proceed()
    return turn.state, turn.commands


class _Turn:
    def __init__(self, state: State, now: float) -> None:
        self.state, self.now = state, now
        self.commands: list[Command] = []

    def observe(self, observation: Observation) -> None:
        state, generation = self.state, self.state.generation
        match observation:
            # A slice beyond those reserved was given up while its arrival was on the way here.
            case signals.SliceReady(arrived) if len(state.ready) < state.reserved:
                state.ready, state.changed_at = (*state.ready, arrived), self.now
            case signals.SliceLost(lost, cause):
                state.ready = tuple(ready for ready in state.ready if ready != lost)
                if generation and lost in generation.slices:
                    self._recover(generation, Fault("preemption", cause, self.now))
            case signals.Reported(number, rank, report) if generation:
                if number == generation.number:
                    self._hear(generation, rank, report)
            case signals.StopRequested():
                state.stopping = True
            case signals.ResizeRequested(slices):
                state.size_limit = slices
            case events.Notice():
                self.commands.append(observation)

    def supervise(self, generation: Generation) -> None:
        """Watches a live generation, and winds it up when it should stop or change size."""
        state, watchdog = self.state, generation.watchdog
        self._reserve(max(self._wanted(), len(generation.slices)))
        if generation.suspected:
            if self.now - generation.suspected.at >= BLAME_S:
                self._recover(generation, generation.suspected)
        elif hang := watchdog.verdict(state.rules.cluster.hang_timeout_s, self.now):
            self._recover(generation, Fault("failure", hang, watchdog.progressed_at))
        elif state.stopping or self._size() not in (None, len(generation.slices)):
            idle = watchdog.phase in ("start", "connect", "restore", "compile")
            if idle and generation.step == state.committed_step:
                self._wind_up(generation)  # there is nothing to save
            elif not generation.interrupted:
                state.generation = replace(generation, interrupted=True)
                self.commands.append(signals.Interrupt())

    def proceed(self) -> None:
        """With no live generation: ends the run, starts one, or waits."""
        state = self.state
        if state.committed_step >= state.rules.total_steps:
            self._end("finished")
        elif state.stopping:
            self._end("stopped")
        else:
            self._reserve(self._wanted())
            size, have, need = self._size(), len(state.ready), self._allowed().min
            if size and self.now >= state.not_before:
                self._launch(state.ready[:size])
            elif have < need and self.now - state.changed_at >= PATIENCE_S:
                self._show("waiting", f"Ray has {have} of the {need} slices needed")
            else:
                self._show("starting")

    def _allowed(self) -> Slices:
        # A generation ends where the allowed size changes, so any of its steps would do.
        return self.state.rules.span_after(self.state.committed_step)[1]

    def _wanted(self) -> int:
        allowed = self._allowed()
        return max(allowed.min, min(allowed.max, self.state.size_limit or allowed.max))

    def _size(self) -> int | None:
        """The number of slices to run on, unless it is too early to say."""
        have = len(self.state.ready)
        if have >= self._wanted():
            return self._wanted()
        settled = self.now - self.state.changed_at >= SETTLE_S
        return have if settled and have >= self._allowed().min else None

    def _reserve(self, slices: int) -> None:
        state = self.state
        if slices != state.reserved:
            state.reserved, state.ready, state.changed_at = slices, state.ready[:slices], self.now
            self.commands.append(signals.Reserve(slices))

    def _launch(self, slices: tuple[int, ...]) -> None:
        state, step = self.state, self.state.committed_step
        last_step = state.rules.span_after(step)[0]
        watchdog = Watchdog.start(len(slices) * state.rules.cluster.hosts_per_slice, self.now)
        state.generations += 1
        state.generation = Generation(state.generations, slices, last_step, watchdog, step)
        self.commands.append(signals.Launch(state.generations, slices, step, last_step))
        self._enter("start")
        self._show("starting")

    def _hear(self, generation: Generation, rank: int, report: messages.Report) -> None:
        watchdog = generation.watchdog.hear(rank, report, self.now)
        generation = self.state.generation = replace(generation, watchdog=watchdog)
        match report:
            case messages.Progress(phase) if rank == 0:
                self._enter(phase)
            case events.StageStarted() | events.Measured():
                self.commands.append(report)
            case events.Stepped():
                self._count_step(generation, report)
            case messages.Saved(step, last):
                self._count_save(generation, rank, step, last)
            case messages.Damaged(step, reason):
                self._fall_back(step, reason)
            case messages.Exited(code) if -code in (signal.SIGKILL, signal.SIGTERM):
                self._recover(generation, Fault("preemption", _exit_cause(rank, code), self.now))
            case messages.Exited(code) if not generation.suspected:
                fault = Fault("failure", _exit_cause(rank, code), self.now)
                self.state.generation = replace(generation, suspected=fault)
            case messages.Raised(error, permanent) if not generation.suspected:
                fault = Fault("failure", f"rank {rank} raised {error}", self.now, permanent)
                self.state.generation = replace(generation, suspected=fault)

    def _count_step(self, generation: Generation, stepped: events.Stepped) -> None:
        state = self.state
        state.generation = replace(generation, step=stepped.step)
        self.commands.append(stepped)
        self._close_outage()
        self._show("running")
        if stepped.step > state.furthest_step:
            state.furthest_step, state.faults = stepped.step, ()
        state.skipped_steps = state.skipped_steps + 1 if stepped.values.get("skipped") else 0
        if state.skipped_steps >= MAX_SKIPPED_STEPS:
            cause = f"{state.skipped_steps} steps in a row, up to {stepped.step}, were not finite"
            self._end("failed", f"{cause}; lower the learning rate or check the data")
        elif state.skipped_steps:
            text = f"step {stepped.step} was not finite, so its update was skipped"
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
        self.commands.append(signals.Commit(step, hosts, state.checkpoints))
        if last:
            self._wind_up(generation)

    def _wind_up(self, generation: Generation) -> None:
        """Ends a generation that has lost nothing."""
        self._kill()
        if self.state.stopping or generation.step == generation.last_step:
            return
        size = len(generation.slices)
        if generation.interrupted or self._size() not in (None, size):
            cause = f"the run changed size from {size} slices to {self._size() or size}"
            self._open_outage("resize", cause, generation.step, self.now)
        else:
            cause = "a worker got notice of preemption"
            self._open_outage("preemption", cause, generation.step, self.now)

    def _recover(self, generation: Generation, fault: Fault) -> None:
        state, cluster = self.state, self.state.rules.cluster
        self._kill()
        self._open_outage(fault.category, fault.cause, generation.step, fault.at)
        state.faults = (*state.faults, fault.category)
        count = state.faults.count(fault.category)
        budget = cluster.max_failures if fault.category == "failure" else cluster.max_preemptions
        if fault.permanent:
            self._end("failed", fault.cause)
        elif count > budget and not state.stopping:
            furthest = max(state.furthest_step, state.committed_step)
            tries = f"{count} {fault.category}s without getting past step {furthest}"
            self._end("failed", f"{fault.cause} ({tries})")
        # The first retry is immediate, since most faults do not come back.
        state.not_before = self.now + min(MAX_BACKOFF_S, 2 ** min(count - 1, 10) - 1)

    def _fall_back(self, step: int, reason: str) -> None:
        state = self.state
        self._kill()
        self.commands.append(events.Notice(f"skipping the damaged checkpoint {step}: {reason}"))
        state.checkpoints = tuple(kept for kept in state.checkpoints if kept < step)
        if not state.checkpoints:
            self._end("failed", "every checkpoint is damaged; restore one, or pass --fresh")

    def _open_outage(
        self, category: Literal["preemption", "failure", "resize"], cause: str, step: int, at: float
    ) -> None:
        state = self.state
        self._close_outage()
        state.incidents += 1
        lost = max(0, step - state.committed_step)
        incident = events.Incident(state.incidents, category, cause, step, lost, 0.0, {})
        state.outage = Outage(incident, "detect", at).enter("wait", self.now)
        self.commands.append(state.outage.incident)

    def _close_outage(self) -> None:
        if outage := self.state.outage:
            self.commands.append(outage.end(self.state.committed_step, self.now))
            self.state.outage = None

    def _enter(self, phase: str) -> None:
        if self.state.outage:
            self.state.outage = self.state.outage.enter(phase, self.now)

    def _kill(self) -> None:
        if self.state.generation:
            self.state.generation, self.state.skipped_steps = None, 0
            self.commands.append(signals.Kill())

    def _end(self, outcome: events.RunState, detail: str = "") -> None:
        self._kill()
        self._close_outage()
        self._show(outcome, detail)

    def _show(self, run_state: events.RunState, detail: str = "") -> None:
        if (shown := events.StateChanged(run_state, detail)) != self.state.shown:
            self.state.shown = shown
            self.commands.append(shown)


def _exit_cause(rank: int, code: int) -> str:
    if -code in set(signal.Signals):
        return f"the worker of rank {rank} was killed by {signal.Signals(-code).name}"
    return f"the worker of rank {rank} exited with code {code}"
