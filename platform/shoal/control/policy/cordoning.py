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
PAROLE_S = 600.0  # a run that has too few slices for this long tries its cordoned nodes again


def judge(change: Transition, generation: Generation, fault: Fault) -> None:
    """Call once a killed generation's hosts have all answered, so that none of them was lost."""
    state = change.state
    nodes = frozenset(generation.nodes[rank] for rank in fault.ranks)
    if not 0 < len(nodes) <= max(1, len(set(generation.nodes)) // 2):
        return
    state.retries = state.retries.with_latest(fault := replace(fault, nodes=nodes))
    alike = [f for f in state.retries.faults if f.nodes and f.symptom == fault.symptom]
    if not frozenset.intersection(*(each.nodes for each in alike)):
        if innocent := [
            node for each in alike for node in each.nodes if node in state.cordons.reasons
        ]:
            change.warn("the fault follows the run from node to node, so it is the program's")
            _lift(change, innocent)
        return
    for node in sorted(nodes):
        # It failed under two ranks, and with other nodes to compare it to.
        is_proven = len(set(generation.nodes)) > 1 and any(
            earlier.ranks.isdisjoint(fault.ranks) for earlier in alike
        )
        is_second = _blame(change, node)
        if not (is_proven or _can_do_without(change, generation, node)):
            rank = min(rank for rank in fault.ranks if generation.nodes[rank] == node)
            node_of = dict(zip(generation.hosts, generation.nodes, strict=True)).__getitem__
            hosts_per_slice = state.rules.cluster.hosts_per_slice
            state.ranks = with_rank_moved(state.ranks, rank, node_of, hosts_per_slice)
        elif is_second:
            _cordon(change, node, f"it failed twice; the second time, {fault.cause}")


def on_failure_to_start(change: Transition, failed: messages.HostFailedToStart) -> None:
    if _blame(change, failed.node):
        _cordon(change, failed.node, f"it failed twice; the second time, {failed.cause}")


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
        if not state.cordons.reasons.keys().isdisjoint(state.fleet.held[number].nodes):
            state.fleet = state.fleet.avoiding(number, math.inf)


def _blame(change: Transition, node: Node) -> bool:
    """Returns whether the node has been blamed before."""
    cordons = change.state.cordons
    change.state.cordons = replace(cordons, blamed_at=cordons.blamed_at.insert(node, change.now))
    return change.now - cordons.blamed_at.get(node, -math.inf) <= REMEMBERED_S


def _can_do_without(change: Transition, generation: Generation, node: Node) -> bool:
    fleet, cordons = change.state.fleet, change.state.cordons
    if len(fleet.held) - len(fleet.on_nodes({node, *cordons.reasons})) >= generation.allowed.min:
        return True
    taken = {each for held in fleet.held.values() for each in held.nodes} | {node, *cordons.reasons}
    return bool(cordons.cluster - {each.id for each in taken})


def _cordon(change: Transition, node: Node, reason: str) -> None:
    cordons = change.state.cordons
    cordoned = sum(each.id in cordons.cluster for each in cordons.reasons)
    if node not in cordons.reasons and cordoned < len(cordons.cluster) // 2:
        change.warn(f"node {node.address} ({node.id[:8]}) is cordoned, since {reason}")
        _set(change, cordons.reasons | {node: reason})
        release_slices_on_cordoned_nodes(change, list(change.state.fleet.held))


def _lift(change: Transition, nodes: Collection[Node]) -> None:
    cordons = change.state.cordons
    for node in nodes:
        cordons = replace(cordons, blamed_at=cordons.blamed_at.discard(node))
    change.state.cordons = cordons
    _set(change, {node: why for node, why in cordons.reasons.items() if node not in nodes})


def _set(change: Transition, reasons: dict[Node, str]) -> None:
    change.state.cordons = replace(change.state.cordons, reasons=reasons)
    change.commands.append(messages.Exclude(frozenset(node.id for node in reasons)))
    change.commands.append(events.Cordoned(listed(reasons)))
