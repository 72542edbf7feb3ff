"""Blames faults on nodes, and leaves out a node that is blamed twice.

A fault that is not one node's must never cost the run its machines. So nothing is blamed on most
nodes at once, a fault that follows the run to another node lifts the cordons that it caused, and
the run gives up a node that it cannot do without only on proof.
"""

import math
from collections.abc import Collection
from dataclasses import replace

from shoal.control.policy import messages
from shoal.control.policy.faults import Fault
from shoal.control.policy.hosts import Node, listed, with_rank_moved
from shoal.control.policy.state import Generation
from shoal.control.policy.transition import Transition
from shoal.tracking import events

REMEMBERED_S = 24 * 3600.0  # two faults further apart than this are no pattern
_SOON_S = 600.0  # a cordon has not helped if its fault is back within this
PAROLE_S = 600.0  # a run that has too few slices for this long tries its cordoned nodes again


def judge(change: Transition, generation: Generation, fault: Fault) -> None:
    """Call once a killed generation's hosts have all answered, so that none of them was lost."""
    state, in_use = change.state, len(set(generation.nodes))
    nodes = frozenset(generation.nodes[rank] for rank in fault.ranks)
    if not 0 < len(nodes) <= max(1, in_use // 2):
        return
    state.retries = state.retries.with_latest(fault := replace(fault, nodes=nodes))
    alike = [f for f in state.retries.faults if f.nodes and f.symptom == fault.symptom]
    if _is_the_programs(change, fault, alike):
        return
    repeaters = _blame(change, nodes)
    # It failed under two ranks, and with other nodes to compare it to.
    is_proven = in_use > 1 and any(earlier.ranks.isdisjoint(fault.ranks) for earlier in alike)
    if is_proven or _can_do_without(change, generation, nodes):
        _cordon(change, repeaters, fault)
    else:
        node_of = dict(zip(generation.hosts, generation.nodes, strict=True)).__getitem__
        hosts_per_slice = state.rules.cluster.hosts_per_slice
        state.ranks = with_rank_moved(state.ranks, min(fault.ranks), node_of, hosts_per_slice)


def on_failure_to_start(change: Transition, failed: messages.HostFailedToStart) -> None:
    _cordon(change, _blame(change, [failed.node]), Fault("failure", failed.cause, change.now))


def on_shortage(change: Transition) -> None:
    cordons = change.state.cordons
    if cordons.short_since is None:
        change.state.cordons = replace(cordons, short_since=change.now)
    elif cordons.reasons and change.now - cordons.short_since >= PAROLE_S:
        change.warn("no other nodes have come, so the cordoned ones are tried again")
        pardon(change, cordons.reasons)


def pardon(change: Transition, nodes: Collection[Node]) -> None:
    """Gives the nodes a new trial, which their earlier faults must not cut short."""
    retries = change.state.retries
    faults = tuple(fault for fault in retries.faults if fault.nodes.isdisjoint(nodes))
    change.state.retries = replace(retries, faults=faults)
    _lift(change, nodes)


def release_slices_on_cordoned_nodes(change: Transition, numbers: Collection[int]) -> None:
    state = change.state
    for number in numbers:
        if any(node in state.cordons.reasons for node in state.fleet.held[number].nodes):
            state.fleet = state.fleet.avoiding(number, math.inf)


def _is_the_programs(change: Transition, fault: Fault, alike: list[Fault]) -> bool:
    """Also lifts the cordons that it led to. `alike` has the faults since training last got on."""
    cordons, now = change.state.cordons, change.now
    innocent = [
        node
        for node, cause in cordons.causes.items()
        if node not in fault.nodes
        and cause.symptom == fault.symptom
        and (now - cause.at < _SOON_S or not cause.ranks.isdisjoint(fault.ranks))
    ]
    if innocent:
        change.warn(
            "the same fault came on other nodes too, so the code or the data is the likely cause; "
            "`shoal logs` shows what the workers printed"
        )
        change.state.cordons = replace(
            cordons, excused_at=cordons.excused_at | {fault.symptom: now}
        )
        _lift(change, set(innocent))
        return True
    if len(alike) > 1:  # it stops the run, so it is excused only if it moves
        return not frozenset.intersection(*(each.nodes for each in alike))
    return now - cordons.excused_at.get(fault.symptom, -math.inf) <= REMEMBERED_S


def _blame(change: Transition, nodes: Collection[Node]) -> list[Node]:
    """Returns those that have been blamed before."""
    cordons, now = change.state.cordons, change.now
    blamed_at = cordons.blamed_at
    for node in nodes:
        blamed_at = blamed_at.insert(node, now)
    change.state.cordons = replace(cordons, blamed_at=blamed_at)
    return sorted(n for n in nodes if now - cordons.blamed_at.get(n, -math.inf) <= REMEMBERED_S)


def _can_do_without(change: Transition, generation: Generation, nodes: frozenset[Node]) -> bool:
    fleet, cordons = change.state.fleet, change.state.cordons
    left_out = {*nodes, *cordons.reasons}
    if len(fleet.held) - len(fleet.on_nodes(left_out)) >= generation.allowed.min:
        return True
    taken = {each for held in fleet.held.values() for each in held.nodes} | left_out
    return len(cordons.cluster - {each.id for each in taken}) >= len(nodes)


def _cordon(change: Transition, nodes: list[Node], fault: Fault) -> None:
    cordons, reason = change.state.cordons, f"it failed twice; the second time, {fault.cause}"
    room = len(cordons.cluster) // 2 - sum(each.id in cordons.cluster for each in cordons.reasons)
    if not (new := [node for node in nodes if node not in cordons.reasons][: max(0, room)]):
        return
    for node in new:
        change.warn(f"node {node.address} ({node.id[:8]}) is cordoned, since {reason}")
    cause = replace(fault, at=change.now)
    change.state.cordons = replace(cordons, causes=cordons.causes | dict.fromkeys(new, cause))
    _set(change, cordons.reasons | dict.fromkeys(new, reason))
    release_slices_on_cordoned_nodes(change, list(change.state.fleet.held))


def _lift(change: Transition, nodes: Collection[Node]) -> None:
    cordons = change.state.cordons
    for node in nodes:
        cordons = replace(cordons, blamed_at=cordons.blamed_at.discard(node))
    causes = {node: cause for node, cause in cordons.causes.items() if node not in nodes}
    change.state.cordons = replace(cordons, causes=causes)
    _set(change, {node: why for node, why in cordons.reasons.items() if node not in nodes})


def _set(change: Transition, reasons: dict[Node, str]) -> None:
    change.state.cordons = replace(change.state.cordons, reasons=reasons)
    change.commands.append(messages.Exclude(frozenset(node.id for node in reasons)))
    change.commands.append(events.Cordoned(listed(reasons)))
