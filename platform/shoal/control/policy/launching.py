"""Where the next generation resumes, and on which hosts."""

from dataclasses import dataclass, field, replace

from shoal.control.policy import messages, recovery
from shoal.control.policy.hosts import HostId, buddies, in_rank_order
from shoal.control.policy.rules import Sizes
from shoal.control.policy.snapshots import Holders
from shoal.control.policy.state import Generation, State
from shoal.control.policy.transition import Transition
from shoal.control.policy.watchdog import Watchdog
from shoal.tracking.events import RestoredFrom
from shoal.worker.protocol import SnapshotId


@dataclass(frozen=True)
class ResumePoint:
    step: int
    last_step: int  # a generation ends where the allowed size changes
    allowed: Sizes
    snapshot: SnapshotId | None = None
    holders: Holders = field(default_factory=dict)
    save_first: bool = False


def resume_point(state: State) -> ResumePoint:
    """Call only while the run has steps left to train or to save."""
    rules, step = state.rules, state.saved_step
    next_save = rules.save_after(step)  # which no recovery may skip
    if not (found := state.snapshots.newest(max(1, step), next_save)):
        return ResumePoint(step, *rules.span_after(step))
    snapshot, holders = found
    is_wanted = state.stopping or state.storage.owes_save or snapshot.step == next_save
    save_first = is_wanted and snapshot.step > step
    last_step, allowed = rules.span_after(snapshot.step - save_first)
    last_step = snapshot.step if state.stopping else last_step
    return ResumePoint(snapshot.step, last_step, allowed, snapshot, holders, save_first)


def rescue(change: Transition, point: ResumePoint) -> bool:
    """Launches workers only to save, if steps would be lost with slices that are to be released.

    Those may be faulty, so they get one try. Returns whether it launched.
    """
    state, used = change.state, last_used(change.state)
    if point.step in (state.saved_step, state.rescued_step) or not all(
        map(state.fleet.is_ready, used)
    ):
        return False
    leaving = [host for host in state.ranks if state.fleet.is_leaving(host.slice)]
    if not leaving or state.snapshots.without_hosts(leaving).newest(point.step, point.step):
        return False
    state.rescued_step, allowed = point.step, state.rules.span_after(point.step - 1)[1]
    saving = replace(point, last_step=point.step, allowed=allowed, save_first=True)
    launch(change, saving, sorted(used))
    return True


def update_reservation(change: Transition, allowed: Sizes, in_use: frozenset[int]) -> bool:
    """Returns whether any slice was released."""
    state, cluster = change.state, change.state.rules.cluster
    count = max(state.fleet.wanted(allowed) + cluster.spare_slices, len(in_use))
    if count != state.fleet.reserved:
        state.fleet = replace(state.fleet, reserved=count, changed_at=change.now)
        change.commands.append(messages.Reserve(count))
    surplus = state.fleet.surplus(in_use, in_use or last_used(state))
    for number in surplus:
        state.fleet = state.fleet.without(number)
        recovery.on_hosts_gone(change, [HostId(number, n) for n in range(cluster.hosts_per_slice)])
        change.commands.append(messages.Release(number))
    return bool(surplus)


def last_used(state: State) -> frozenset[int]:
    return frozenset(host.slice for host in state.ranks)


def launch(change: Transition, point: ResumePoint, slices: list[int]) -> None:
    state, hosts_per_slice = change.state, change.state.rules.cluster.hosts_per_slice
    hosts = in_rank_order(slices, hosts_per_slice, state.ranks)
    nodes = tuple(map(state.fleet.node_of, hosts))
    _record_source(change, point, hosts)
    state.generations, state.ranks = state.generations + 1, hosts
    watchdog = Watchdog(len(hosts), change.now)
    where = hosts, nodes, frozenset(slices), point.allowed
    state.generation = Generation(state.generations, *where, point.last_step, watchdog, point.step)
    state.cordons = replace(state.cordons, short_since=None)
    state.snapshots = state.snapshots.only(point.snapshot)
    state.retries = state.retries.after_step(point.step)
    if state.saved_at is None or point.step == state.saved_step:
        state.saved_at = change.now
    change.commands.append(
        messages.Launch(
            state.generations,
            hosts,
            point.step,
            point.last_step,
            buddies(nodes, hosts_per_slice),
            point.snapshot,
            point.holders,
            state.saved_step,
            point.save_first,
            change.now - state.saved_at,
            state.oom_retries,
        )
    )
    change.enter_phase("start")
    change.publish("starting")


def _record_source(change: Transition, point: ResumePoint, hosts: tuple[HostId, ...]) -> None:
    state = change.state
    source: RestoredFrom | None = "storage" if point.step else None
    if point.snapshot:
        all_survive = all(host in state.snapshots.held for host in state.ranks)
        source = "memory" if all_survive and set(hosts) == set(state.ranks) else "peer"
    elif state.snapshots.latest_step > point.step:
        origin = f"checkpoint {point.step} in the storage" if point.step else "the first step"
        change.warn(f"no whole snapshot is left in memory, so the run goes back to {origin}")
    if state.outage:
        state.outage = state.outage.resuming(point.step, source)
