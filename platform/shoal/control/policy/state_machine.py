"""The coordinator's decisions, a pure function: (state, observations, now) -> (state, commands).

A run alternates between having a generation of workers and having none. `recovery` ends one,
`launching` starts the next, and `reports` follows it in between.
"""

import copy
import math
from collections.abc import Iterable
from dataclasses import replace

from shoal.control.policy import cordoning, launching, messages, recovery, reports, stragglers
from shoal.control.policy.messages import Command, Observation
from shoal.control.policy.outage import Outage
from shoal.control.policy.state import Generation, State
from shoal.control.policy.transition import Transition
from shoal.tracking import events

ROOT_CAUSE_WAIT_S = 1.0  # if an error is secondary to a peer's death, that is reported within this
STOP_GRACE_S = 15.0  # how long a stop waits for storage or hosts to save with
_STILL_WAITING_S = 15.0  # a worker that waits for the storage says so more often than this

_IF_SHORT = ". The run goes on once they are free; check `ray status`, or lower cluster.slices"
_IF_FAILING = "free some space or renew the credentials, and the run goes on by itself"


def decide(
    state: State, observations: Iterable[Observation], now: float
) -> tuple[State, list[Command]]:
    """Returns the next state and the commands to carry out. `state` itself is not changed.

    An observation costs the same on any number of hosts. What looks at them all runs once a call.
    """
    change = Transition(state := copy.copy(state), now)
    for observation in observations:
        if not state.ended:
            _observe(change, observation)
    if not state.ended and _stop_is_overdue(state, now):
        change.warn(f"the run stops without saving any step after {state.committed_step}")
        change.end("stopped")
    if not state.ended and state.live:
        _supervise(change, state.live)
    if not state.ended and state.generation and not state.live and not state.generation.awaited:
        recovery.conclude(change, state.generation)
    if not state.ended and not state.generation:
        _launch_or_end(change)
    if state.outage and not state.live and state.published.state == "running":
        change.publish("starting")  # its hosts may take long to say what they hold
    return state, change.commands


def _observe(change: Transition, observation: Observation) -> None:
    state, now = change.state, change.now
    match observation:
        case messages.Reported(number, rank, report):
            if state.generation and number == state.generation.number:
                reports.on_report(change, state.generation, rank, report)
        case messages.WorkersStarted(number, hosts):
            if state.live and number == state.live.number:
                change.commands.append(events.HostsAssigned(hosts))
        case messages.SliceGranted(number, nodes):
            state.fleet = state.fleet.granted(number, nodes, now)
            cordoning.release_slices_on_cordoned_nodes(change, [number])
        case messages.SliceReady(number):
            state.fleet = state.fleet.ready(number, now)
        case messages.SliceDraining(number, cause):
            recovery.on_notice(change, number, cause, avoid_until=math.inf)
        case messages.SliceLost():
            recovery.on_slice_lost(change, observation)
        case messages.HostFailedToStart():
            cordoning.on_failure_to_start(change, observation)
        case messages.NodesListed(ids):
            state.cordons = replace(state.cordons, cluster=ids)
        case messages.CommitWritten(step):
            reports.on_commit(change, step)
        case messages.StorageChanged(failure):
            _on_storage(change, failure)
        case messages.StopRequested() if not state.stopping:
            state.stop_asked_at = now
        case messages.ResizeRequested(slices):
            state.fleet = replace(state.fleet, limit=slices, cooldown_s=0.0)
        case messages.UncordonRequested(node_id):
            cordoning.pardon(change, [node for node in state.cordons.reasons if node.id == node_id])
        case messages.Paused(seconds):
            _excuse_silence(change, seconds)
        case messages.TookOver(_, ago_s, events.Incident() as unfinished):
            state.outage = Outage(unfinished, "relaunch", now - ago_s).enter("wait", now)
        case messages.TookOver(step, ago_s):
            change.open_outage("preemption", "the coordinator died", step, "relaunch", now - ago_s)
        case events.Notice():
            change.commands.append(observation)


def _supervise(change: Transition, live: Generation) -> None:
    """With a live generation: recovers from a fault or a hang, or begins a graceful stop."""
    state = change.state
    launching.update_reservation(change, live.allowed, live.slices)
    if live.suspected:
        if change.now - live.suspected.at >= ROOT_CAUSE_WAIT_S:
            recovery.on_fault(change, live, live.suspected)
    elif hang := live.watchdog.hang(state.rules.cluster, change.now):
        recovery.on_fault(change, live, hang)
    elif state.stopping or live.preemption or recovery.better_size(change, live):
        recovery.begin_graceful_stop(change, live)
    elif change.now - live.paces_checked_at >= stragglers.CHECK_EVERY_S:
        stragglers.check(change, live)


def _launch_or_end(change: Transition) -> None:
    """With no generation: ends the run, launches a generation, or waits."""
    state = change.state
    if state.saved_step >= state.rules.total_steps:
        if state.committing:
            _wait_for_storage(change)
        else:
            change.end("finished")
        return
    point = launching.resume_point(state)
    if launching.rescue(change, point):
        return
    while not state.stopping and launching.update_reservation(change, point.allowed, frozenset()):
        point = launching.resume_point(state)  # without the snapshots on the released slices
    slices = state.fleet.choose(point.allowed, change.now, launching.last_used(state))
    failure = state.retries.exceeded(state.rules.cluster, state.cordons.reasons)
    if state.committing and (state.stopping or failure or not point.snapshot):
        _wait(change, point)
    elif state.stopping and (failure or not point.save_first):
        change.end("stopped")
    elif failure:
        change.end("failed", failure)
    elif slices and change.now >= state.not_before:
        launching.launch(change, point, slices)
    else:
        _wait(change, point)


def _wait(change: Transition, point: launching.ResumePoint) -> None:
    state = change.state
    if state.fleet.is_short(point.allowed, change.now):
        need = f"{point.allowed.min} slices needed, each {state.rules.cluster.describe()}"
        hint = "; `shoal uncordon` gives it the cordoned nodes back" * bool(state.cordons.reasons)
        change.publish("waiting", f"Ray has {len(state.fleet.held)} of the {need}{hint}{_IF_SHORT}")
        cordoning.on_shortage(change)
    else:
        _wait_for_storage(change)


def _wait_for_storage(change: Transition) -> None:
    state, outage = change.state, change.state.outage
    if state.storage.failure:
        change.publish("waiting", f"the storage fails: {state.storage.failure}")
    elif outage and outage.incident.category == "storage":
        change.publish("waiting", f"the run tries again, since {outage.incident.cause}")
    elif not state.committing:
        change.publish("starting")


def _on_storage(change: Transition, failure: str | None) -> None:
    state = change.state
    if failure and not state.storage.failure:
        change.warn(f"the run directory's storage fails ({failure}); {_IF_FAILING}")
    elif state.storage.failure and not failure:
        change.warn("the run directory's storage works again")
        _excuse_silence(change, math.inf)
        if state.outage and state.outage.incident.category == "storage":
            state.not_before = change.now
    state.storage = replace(state.storage, failure=failure)


def _stop_is_overdue(state: State, now: float) -> bool:
    """A stop waits for a save for as long as that gets on, and only briefly for a chance to."""
    if state.stop_asked_at is None or now - state.stop_asked_at <= STOP_GRACE_S:
        return False
    is_failing = state.storage.failure or now - state.storage.awaited_at < _STILL_WAITING_S
    return bool(is_failing) or not (state.generation or state.committing)


def _excuse_silence(change: Transition, seconds: float) -> None:
    if live := change.state.live:
        change.state.generation = replace(
            live, watchdog=live.watchdog.extended(seconds, change.now)
        )
