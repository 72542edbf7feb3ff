"""The slices that a run holds, and the choice of which to train on."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass, field, replace

from rpds import HashTrieMap

from shoal.control.policy.hosts import HostId, Node
from shoal.control.policy.rules import Sizes

SETTLE_S = 3.0  # slices that arrive together should cause one start, not one each
WARM_UP_S = 30.0  # the longest wait for a slice that is granted and still doing its imports
SHORTAGE_AFTER_S = 10.0  # hosts take some seconds to answer even when Ray has spare for them
STABLE_S = 120.0  # losing a slice sooner than this after growing lengthens the cooldown
MIN_COOLDOWN_S, MAX_COOLDOWN_S = 10.0, 300.0


@dataclass(frozen=True)
class _Slice:
    nodes: tuple[Node, ...]
    ready: bool = False
    avoided_until: float = -math.inf  # after a preemption notice; infinite if it is to be released


@dataclass(frozen=True)
class Fleet:
    held: HashTrieMap[int, _Slice] = field(default_factory=HashTrieMap)  # by number
    reserved: int = 0
    limit: int | None = None  # from `shoal resize`
    changed_at: float = 0.0  # when a slice was last asked for, or arrived
    grown_at: float | None = None  # until the next loss
    cooldown_s: float = 0.0  # how long new slices must stay before the run grows onto them

    def wanted(self, allowed: Sizes) -> int:
        return allowed.nearest(self.limit or allowed.max)

    def node_of(self, host: HostId) -> Node:
        return self.held[host.slice].nodes[host.bundle]

    def is_ready(self, number: int) -> bool:
        return number in self.held and self.held[number].ready

    def is_leaving(self, number: int) -> bool:
        return self.held[number].avoided_until == math.inf

    def on_nodes(self, nodes: Collection[Node]) -> list[int]:
        return [n for n, held in self.held.items() if any(node in nodes for node in held.nodes)]

    def choose(self, allowed: Sizes, now: float, used: Collection[int]) -> list[int] | None:
        """Returns the slices to run on, or None if there are too few or more are arriving."""
        ready = [
            (n, self.held[n].avoided_until) for n in self._best_first(used) if self.held[n].ready
        ]
        chosen = [number for number, until in ready if until <= now]
        # Training on a slice that has had notice is still better than not training.
        avoided = [number for number, until in ready if now < until < math.inf]
        chosen += avoided[: max(0, allowed.min - len(chosen))]
        if len(chosen) >= (wanted := self.wanted(allowed)):
            return chosen[:wanted]
        settled = now - self.changed_at >= (SETTLE_S if len(ready) == len(self.held) else WARM_UP_S)
        size = allowed.nearest(len(chosen))
        return chosen[:size] if settled and len(chosen) >= size else None

    def may_grow(self, now: float) -> bool:
        return now - self.changed_at >= self.cooldown_s

    def is_short(self, allowed: Sizes, now: float) -> bool:
        return len(self.held) < allowed.min and now - self.changed_at >= SHORTAGE_AFTER_S

    def surplus(self, in_use: Collection[int], used: Collection[int]) -> list[int]:
        """Returns the idle slices to release: those due to go, and any beyond the reservation."""
        idle = [(n, self.held[n]) for n in self.held if n not in in_use]
        idle.sort(key=lambda e: (e[1].avoided_until, not e[1].ready, e[0] not in used, e[0]))
        spare = self.reserved - len(in_use)
        return [n for i, (n, _) in enumerate(idle) if i >= spare or self.is_leaving(n)]

    def granted(self, number: int, nodes: tuple[Node, ...], now: float) -> Fleet:
        return replace(self, held=self.held.insert(number, _Slice(nodes)), changed_at=now)

    def ready(self, number: int, now: float) -> Fleet:
        if not (held := self.held.get(number)):
            return self
        return replace(
            self, held=self.held.insert(number, replace(held, ready=True)), changed_at=now
        )

    def avoiding(self, number: int, until: float) -> Fleet:
        if not (held := self.held.get(number)) or until <= held.avoided_until:
            return self
        return replace(self, held=self.held.insert(number, replace(held, avoided_until=until)))

    def without(self, number: int) -> Fleet:
        return replace(self, held=self.held.discard(number))

    def after_loss(self, now: float) -> Fleet:
        """Doubles the cooldown if the loss comes soon after growing, and otherwise resets it."""
        if self.grown_at is None:
            return self
        longer = min(MAX_COOLDOWN_S, max(MIN_COOLDOWN_S, 2 * self.cooldown_s))
        return replace(
            self, grown_at=None, cooldown_s=longer if now - self.grown_at < STABLE_S else 0
        )

    def _best_first(self, used: Collection[int]) -> list[int]:
        """The slices that were used last hold the snapshots."""
        return sorted(self.held, key=lambda number: (number not in used, number))
