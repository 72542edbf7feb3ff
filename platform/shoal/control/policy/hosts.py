"""Which host takes which rank, and which other host keeps a copy of its snapshots."""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple


class HostId(NamedTuple):
    slice: int
    bundle: int  # its place in the slice's placement group


class Node(NamedTuple):
    address: str
    id: str  # Ray's


def listed(reasons: dict[Node, str]) -> list[dict[str, str]]:
    """Returns nodes with their reasons, as the journal has them."""
    return [{"node": n.address, "node_id": n.id, "reason": why} for n, why in reasons.items()]


def in_rank_order(
    slices: Sequence[int], hosts_per_slice: int, before: Sequence[HostId]
) -> tuple[HostId, ...]:
    """Hosts keep their ranks where they can, since each holds the shards of its last rank."""
    earlier: dict[int, list[HostId]] = {}
    for host in before:
        earlier.setdefault(host.slice, []).append(host)
    chosen = set(slices)
    new = (number for number in slices if number not in earlier)
    places = [number if number in chosen else next(new, None) for number in earlier]
    return tuple(
        host
        for number in (*places, *new)
        if number is not None
        for host in earlier.get(number) or (HostId(number, n) for n in range(hosts_per_slice))
    )


def with_rank_moved(
    hosts: Sequence[HostId], rank: int, node_of: Callable[[HostId], Node], hosts_per_slice: int
) -> tuple[HostId, ...]:
    """Has the rank trade places with one on another node. A slice's ranks stay together."""
    first = rank - rank % hosts_per_slice
    others = range(first, first + hosts_per_slice) if hosts_per_slice > 1 else range(len(hosts))
    other = next((r for r in others if node_of(hosts[r]) != node_of(hosts[rank])), rank)
    moved = list(hosts)
    moved[rank], moved[other] = moved[other], moved[rank]
    return tuple(moved)


def buddies(nodes: Sequence[Hashable], hosts_per_slice: int) -> tuple[int | None, ...]:
    """Returns, for each rank, one in another slice and on another node, as far as there are any.

    It lies half the run away, where data parallelism puts a replica, which needs no copy.
    """
    if len(nodes) == 1:
        return (None,)
    size = hosts_per_slice if len(nodes) > hosts_per_slice else 1
    first_on = {node: rank for rank, node in reversed(list(enumerate(nodes)))}
    ring = sorted(range(0, len(nodes), size), key=lambda rank: first_on[nodes[rank]])
    opposite = {start: ring[(n + len(ring) // 2) % len(ring)] for n, start in enumerate(ring)}
    return tuple(opposite[rank - rank % size] + rank % size for rank in range(len(nodes)))
