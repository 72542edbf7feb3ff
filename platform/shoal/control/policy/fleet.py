"""The slices at hand, and which of them to train on."""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace

from shoal.control.policy.rules import Sizes

SETTLE_S = 3.0  # slices that arrive together should cause one start, not one each
WARM_UP_S = 30.0  # the longest wait for a slice that is granted and still doing its imports
PATIENCE_S = 10.0  # hosts take some seconds to answer even when Ray has room for them
STABLE_S = 120.0  # growth that is undone sooner was not worth it
FIRST_HOLD_S, LONGEST_HOLD_S = 10.0, 300.0


@dataclass(frozen=True)
class _Held:
    number: int
    ready: bool = False
    shunned_until: float = -math.inf  # it has had notice; for ever if it is draining


@dataclass(frozen=True)
class Fleet:
    held: tuple[_Held, ...] = ()  # in order of arrival
    reserved: int = 0
    limit: int | None = None  # from `shoal resize`
    changed_at: float = 0.0  # when a slice was last asked for, or arrived
    grown_at: float | None = None  # until the next loss
    hold_s: float = 0.0  # how long new slices must stay before a running job takes them

    def wanted(self, allowed: Sizes) -> int:
        return allowed.nearest(self.limit or allowed.max)

    def choose(self, allowed: Sizes, now: float) -> tuple[int, ...] | None:
        """The slices to run on, unless there are too few or it is too early to say."""
        ready = [held for held in self.held if held.ready]
        chosen = [held.number for held in ready if held.shunned_until <= now]
        # Training on a slice that is about to go is still better than not training.
        noticed = [held.number for held in ready if now < held.shunned_until < math.inf]
        chosen += noticed[: max(0, allowed.min - len(chosen))]
        if len(chosen) >= (wanted := self.wanted(allowed)):
            return tuple(sorted(chosen[:wanted]))
        settled = now - self.changed_at >= (SETTLE_S if len(ready) == len(self.held) else WARM_UP_S)
        size = allowed.nearest(len(chosen))
        return tuple(sorted(chosen[:size])) if settled and len(chosen) >= size else None

    def may_grow(self, now: float) -> bool:
        return now - self.changed_at >= self.hold_s

    def is_short(self, allowed: Sizes, now: float) -> bool:
        return len(self.held) < allowed.min and now - self.changed_at >= PATIENCE_S

    def surplus(self, in_use: Collection[int]) -> list[int]:
        """Slices to give back: those that drain, and the least useful beyond the reservation."""
        idle = [held for held in self.held if held.number not in in_use]
        idle.sort(key=lambda held: (held.shunned_until, not held.ready))
        room = self.reserved - len(in_use)
        return [h.number for i, h in enumerate(idle) if i >= room or h.shunned_until == math.inf]

    def granted(self, number: int, now: float) -> "Fleet":
        return replace(self, held=(*self.held, _Held(number)), changed_at=now)

    def ready(self, number: int, now: float) -> "Fleet":
        held = tuple(replace(h, ready=True) if h.number == number else h for h in self.held)
        return replace(self, held=held, changed_at=now) if held != self.held else self

    def shunning(self, number: int, until: float) -> "Fleet":
        held = tuple(
            replace(h, shunned_until=max(until, h.shunned_until)) if h.number == number else h
            for h in self.held
        )
        return replace(self, held=held)

    def without(self, numbers: Collection[int]) -> "Fleet":
        return replace(self, held=tuple(held for held in self.held if held.number not in numbers))

    def after_loss(self, now: float) -> "Fleet":
        """Each time that growth is soon undone, the next waits twice as long."""
        if self.grown_at is None:
            return self
        longer = min(LONGEST_HOLD_S, max(FIRST_HOLD_S, 2 * self.hold_s))
        return replace(self, grown_at=None, hold_s=longer if now - self.grown_at < STABLE_S else 0)
