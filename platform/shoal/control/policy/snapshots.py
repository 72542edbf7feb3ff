"""The snapshots that the hosts hold, and the newest of them that is whole."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from operator import itemgetter

from rpds import HashTrieMap

from shoal.control.policy.hosts import HostId
from shoal.worker.protocol import Share, SnapshotId

Holders = dict[int, list[tuple[HostId, Share]]]  # by the share's index


@dataclass(frozen=True)
class Snapshots:
    """Hosts tell what they hold when their workers end, so a step costs the coordinator nothing."""

    held: HashTrieMap[HostId, tuple[Share, ...]] = field(default_factory=HashTrieMap)
    latest_step: int = 0  # the journal has all that happened up to here, and perhaps no more

    def told(self, host: HostId, shares: Iterable[Share]) -> Snapshots:
        return replace(self, held=self.held.insert(host, tuple(shares)))

    def without_hosts(self, hosts: Iterable[HostId]) -> Snapshots:
        held = self.held
        for host in hosts:
            held = held.discard(host)
        return replace(self, held=held)

    def only(self, snapshot: SnapshotId | None) -> Snapshots:
        """A run that resumes from one snapshot supersedes the others."""
        held = {
            h: tuple(s for s in shares if s.snapshot == snapshot) for h, shares in self.held.items()
        }
        return Snapshots(HashTrieMap(held), snapshot.step if snapshot else 0)

    def newest(self, not_before: int, not_after: int) -> tuple[SnapshotId, Holders] | None:
        found: dict[SnapshotId, Holders] = defaultdict(lambda: defaultdict(list))
        for host, shares in self.held.items():
            for share in shares:
                if not_before <= share.snapshot.step <= min(not_after, self.latest_step):
                    found[share.snapshot][share.index].append((host, share))
        for snapshot in sorted(found, reverse=True):
            holders = {
                index: sorted(hosts, key=itemgetter(0)) for index, hosts in found[snapshot].items()
            }
            if 0 in holders and len(holders) == holders[0][0][1].count:
                return snapshot, holders
        return None
