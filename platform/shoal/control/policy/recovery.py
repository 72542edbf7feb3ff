"""How a generation ends: by a fault (kill, then restore), or gracefully (save, then kill)."""

from collections.abc import Iterable
from dataclasses import replace

from shoal.control.policy import cordoning, messages
from shoal.control.policy.faults import Fault
from shoal.control.policy.hosts import HostId
from shoal.control.policy.state import Generation
from shoal.control.policy.transition import Transition
from shoal.worker.protocol import Damaged

_BEFORE_FIRST_STEP = ("start", "connect", "restore", "compile")


def on_fault(
    change: Transition, generation: Generation, fault: Fault, provisional: bool = True
) -> None:
    """Kills the generation. `provisional`: a lost slice may yet prove to be the root cause."""
    state = change.state
    if state.storage.failure and fault.category != "preemption" and not fault.permanent:
        fault = replace(fault, category="storage", ranks=frozenset())  # it may well be the cause
    retries_in_less_memory = _may_use_less_memory(change, generation, fault)
    change.kill(None if retries_in_less_memory else fault)
    if fault.ranks:
        change.commands.append(messages.ListNodes())
    if state.outage and fault.category == state.outage.incident.category == "storage":
        change.enter_phase("wait")  # one outage, however many tries it takes
    else:
        since, slices = fault.at, generation.slices
        change.open_outage(fault.category, fault.cause, generation.step, "detect", since, slices)
    if retries_in_less_memory:
        assert generation.fallback_stage is not None
        state.oom_retries += (generation.fallback_stage,)
        text = "the stage ran out of memory; retrying with a smaller memory setting"
        change.warn(f"{text}, since memory.mode is auto")
        return
    assert state.outage
    state.outage = replace(state.outage, provisional=provisional)
    state.retries = state.retries.after_fault(fault)
    if fault.category == "storage":
        state.storage = replace(state.storage, owes_save=True)
    if fault.permanent:
        change.end("failed", fault.detail or fault.cause)


def on_slice_lost(change: Transition, lost: messages.SliceLost) -> None:
    state, live, outage = change.state, change.state.live, change.state.outage
    in_use = live is not None and lost.slice in live.slices
    fault = Fault(lost.category, lost.cause, change.now - lost.ago_s)
    fault = replace(fault, exhausted="host") if lost.out_of_memory else fault
    state.fleet = state.fleet.without(lost.slice)
    if outage and outage.includes(lost.slice, change.now):
        if in_use:
            change.kill()
        if outage.provisional:  # a worker was blamed, but this loss is the root cause
            state.retries = state.retries.with_latest(fault)
            state.outage = outage.with_root_cause(fault)
            change.commands.append(state.outage.incident)
            _back_off(change)
            if state.generation and not state.live:
                state.generation = replace(state.generation, ended_by=fault)
        state.fleet = state.fleet.after_loss(change.now)
    elif live and in_use:
        on_fault(change, live, fault, provisional=False)
        state.fleet = state.fleet.after_loss(change.now)
    bundles = range(state.rules.cluster.hosts_per_slice) if lost.bundle is None else [lost.bundle]
    on_hosts_gone(change, [HostId(lost.slice, bundle) for bundle in bundles])


def on_hosts_gone(change: Transition, hosts: list[HostId]) -> None:
    change.state.snapshots = change.state.snapshots.without_hosts(hosts)
    stop_waiting_for(change, hosts)


def stop_waiting_for(change: Transition, hosts: Iterable[HostId]) -> None:
    """A killed generation is over once each of its hosts has answered or is gone."""
    if (generation := change.state.generation) and (awaited := generation.awaited) is not None:
        for host in hosts:
            awaited = awaited.discard(host)
        change.state.generation = replace(generation, awaited=awaited)


def conclude(change: Transition, generation: Generation) -> None:
    if generation.ended_by:
        cordoning.judge(change, generation, generation.ended_by)
        _back_off(change)
    change.state.generation = None


def on_damage(change: Transition, damaged: Damaged) -> None:
    state, step = change.state, damaged.step
    change.kill()
    if damaged.in_memory:
        change.warn(
            f"snapshot {step} is damaged ({damaged.reason}), so the run goes back to storage"
        )
        state.snapshots = state.snapshots.only(None)
        return
    change.warn(f"skipping the damaged checkpoint {step}: {damaged.reason}")
    state.checkpoints = tuple(kept for kept in state.checkpoints if kept < step)
    if not state.checkpoints:
        change.end("failed", "every checkpoint is damaged; restore one, or pass --fresh")


def on_notice(change: Transition, number: int, cause: str, avoid_until: float) -> None:
    """Avoids a slice that is about to be preempted. A graceful stop follows."""
    state, live = change.state, change.state.live
    state.fleet = state.fleet.avoiding(number, avoid_until)
    if live and number in live.slices and not live.preemption:
        state.generation = replace(live, preemption=cause)
        state.fleet = state.fleet.after_loss(change.now)


def better_size(change: Transition, generation: Generation) -> int | None:
    """Returns the number of slices to resize to, if the generation should resize."""
    fleet, size = change.state.fleet, len(generation.slices)
    if size == min(fleet.wanted(generation.allowed), len(fleet.held)):
        return None  # as nearly always, and choosing looks at every slice
    chosen = fleet.choose(generation.allowed, change.now, generation.slices) or generation.slices
    is_better = len(chosen) < size or (len(chosen) > size and fleet.may_grow(change.now))
    return len(chosen) if is_better else None


def begin_graceful_stop(change: Transition, generation: Generation) -> None:
    """Asks the workers to save and stop, or ends them at once if they have trained nothing."""
    if generation.interrupted or generation.step == generation.last_step:
        return
    if generation.stepped_at is not None or generation.watchdog.phase not in _BEFORE_FIRST_STEP:
        change.state.generation = replace(generation, interrupted=True)
        change.commands.append(messages.Interrupt())
    # Steps that are only in a snapshot must be saved first. A stop launches workers just for that.
    elif generation.step == change.state.saved_step or change.state.stopping:
        finish_graceful_stop(change, generation)


def finish_graceful_stop(change: Transition, generation: Generation) -> None:
    """Ends a generation whose steps are all saved, and records a preemption or a resize."""
    state, size, step = change.state, len(generation.slices), generation.step
    change.kill()
    if state.stopping or step == generation.last_step:
        return
    new_size, since = better_size(change, generation), generation.stepped_at or change.now
    if generation.preemption or not (new_size or generation.interrupted):
        cause = generation.preemption or "a worker got notice of preemption"
        change.open_outage("preemption", cause, step, "save", since, generation.slices)
        return
    if (new_size or size) > size:
        state.fleet = replace(state.fleet, grown_at=change.now)
    if generation.stepped_at is not None:  # otherwise no training was interrupted
        cause = f"the run changed size from {size} to {new_size or size} slices"
        change.open_outage("resize", cause, step, "save", since)


def _may_use_less_memory(change: Transition, generation: Generation, fault: Fault) -> bool:
    """Returns whether `memory.mode: auto` handles the fault, outside the retry budget."""
    # Smaller settings offload to the host, so they relieve a host only if it is the device.
    on_cpu = change.state.rules.cluster.accelerator == "cpu"
    curable = fault.exhausted == "device" or (fault.exhausted == "host" and on_cpu)
    return curable and generation.fallback_stage is not None


def _back_off(change: Transition) -> None:
    state = change.state
    if state.retries.faults:
        state.not_before = change.now + state.retries.backoff_s(state.cordons.reasons)
