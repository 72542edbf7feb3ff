"""What the reports of workers and their hosts change."""

from dataclasses import replace

from rpds import HashTrieMap

from shoal.control.policy import messages, recovery
from shoal.control.policy.faults import Fault
from shoal.control.policy.state import Generation
from shoal.control.policy.transition import Transition
from shoal.tracking import events
from shoal.worker import protocol

MAX_SKIPPED_STEPS = 5
_WARN_OF_STORAGE_EVERY_S = 60.0


def on_report(
    change: Transition, generation: Generation, rank: int, report: protocol.Report
) -> None:
    """What a generation did before it was killed still counts, even if the report comes after."""
    state = change.state
    match report:
        case protocol.Stopped(shares):
            state.snapshots = state.snapshots.told(generation.hosts[rank], shares)
            recovery.stop_waiting_for(change, [generation.hosts[rank]])
        case _ if not (state.live or generation.ended_by or generation.stepped_at is not None):
            return  # it was called off as having trained nothing
        case events.Stepped():
            _on_step(change, generation, report)
        case (
            events.StageStarted()
            | events.Measured()
            | events.Tabulated()
            | events.Profiled()
            | events.Notice()
        ):
            change.commands.append(report)
        case protocol.Snapshotting(step):
            state.snapshots = replace(state.snapshots, latest_step=step)
        case protocol.Saved():
            _on_save(change, generation, rank, report)
    if live := state.live:
        if (watchdog := live.watchdog.on_report(rank, report, change.now)) is not live.watchdog:
            live = state.generation = replace(live, watchdog=watchdog)
        _on_live_report(change, live, rank, report)


def on_commit(change: Transition, step: int) -> None:
    state = change.state
    state.committing = tuple(other for other in state.committing if other != step)
    state.checkpoints = state.rules.retained([*state.checkpoints, step])
    state.storage = replace(state.storage, owes_save=False)
    change.commands.append(events.Committed(step, list(state.checkpoints)))
    if not state.committing:  # or it would take a later commit for one to delete
        change.commands.append(messages.Prune(state.checkpoints))


def _on_live_report(
    change: Transition, live: Generation, rank: int, report: protocol.Report
) -> None:
    state, now = change.state, change.now
    match report:
        case protocol.Progress(phase) if rank == 0:
            change.enter_phase(phase)
        case protocol.Pace():
            state.generation = replace(live, paces=live.paces.insert(rank, report))
        case protocol.Attempting(stage, has_fallback):
            state.generation = replace(live, fallback_stage=stage if has_fallback else None)
        case protocol.Damaged():
            recovery.on_damage(change, report)
        case protocol.AwaitingStorage(reason):
            if (
                now - state.storage.awaited_at > _WARN_OF_STORAGE_EVERY_S
                and not state.storage.failure
            ):
                change.warn(f"rank {rank} waits for the storage, which fails: {reason}")
            state.storage = replace(state.storage, awaited_at=now)
        # `Interrupt` reaches rank 0 as a notice too, and that one is no preemption.
        case protocol.Noticed() if rank or not live.interrupted:
            cause = f"the worker of rank {rank} got notice of preemption"
            until = now + state.rules.cluster.notice_s
            recovery.on_notice(change, live.hosts[rank].slice, cause, until)
        case protocol.Exited() | protocol.Raised():
            if not (fault := Fault.of(rank, report, now)).may_be_secondary:
                recovery.on_fault(change, live, fault)
            else:
                likeliest = live.suspected.or_root_cause(fault) if live.suspected else fault
                state.generation = replace(live, suspected=likeliest)


def _on_step(change: Transition, generation: Generation, stepped: events.Stepped) -> None:
    state, step = change.state, stepped.step
    skipped = generation.skipped_steps + 1 if stepped.values.get("skipped") else 0
    state.generation = replace(generation, step=step, stepped_at=change.now, skipped_steps=skipped)
    change.commands.append(stepped)
    if state.live:
        state.retries = state.retries.after_step(step)
        change.close_outage()
        change.publish("running")
    else:
        # The fault that ended it came after this step, so it stays in the count.
        if step > state.retries.furthest_step:
            faults = state.retries.faults[-1:] if generation.ended_by else ()
            state.retries = replace(state.retries, furthest_step=step, faults=faults)
        if state.outage:
            state.outage = state.outage.after_step(max(step, state.outage.incident.step))
    if skipped >= MAX_SKIPPED_STEPS:
        change.end("failed", describe_skipped(step, skipped))
    elif skipped:
        change.warn(describe_skipped(step, skipped))


def describe_skipped(step: int, in_a_row: int) -> str:
    if in_a_row < MAX_SKIPPED_STEPS:
        return (
            f"step {step} was not finite, so its update was skipped: its loss or gradients held "
            f"NaN or infinity. Lower optimizer.lr if that recurs"
        )
    cause = f"{in_a_row} steps in a row, up to {step}, were not finite"
    return f"{cause}; lower the learning rate or check the data"


def _on_save(change: Transition, generation: Generation, rank: int, saved: protocol.Saved) -> None:
    """Commits a checkpoint once every rank has saved its part."""
    state, step = change.state, saved.step
    checksums = generation.saved.get(step, HashTrieMap()).insert(rank, saved.checksum)
    if len(checksums) < len(generation.hosts):
        state.generation = replace(generation, saved=generation.saved.insert(step, checksums))
        return
    state.generation = replace(generation, saved=generation.saved.discard(step))
    state.committing, state.saved_at = (*state.committing, step), change.now
    change.commands.append(messages.Commit(step, tuple(checksums[n] for n in sorted(checksums))))
    if saved.last and state.live:
        recovery.finish_graceful_stop(change, state.live)
