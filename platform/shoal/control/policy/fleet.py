"""The slices that a run holds, and the choice of which to train on."""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace

from shoal.control.policy.rules import Sizes

SETTLE_S = 3.0  # slices that arrive together should cause one start, not one each
WARM_UP_S = 30.0  # the longest wait for a slice that is granted and still doing its imports
SHORTAGE_AFTER_S = 10.0  # hosts take some seconds to answer even when Ray has spare for them
STABLE_S = 120.0  # losing a slice sooner than this after growing lengthens the cooldown
MIN_COOLDOWN_S, MAX_COOLDOWN_S = 10.0, 300.0


@dataclass(frozen=True)
class _Slice:
    number: int
    ready: bool = False
    cordoned_until: float = -math.inf  # after a preemption notice; infinite if it is draining


@dataclass(frozen=True)
class Fleet:
    held: tuple[_Slice, ...] = ()  # in order of arrival
    reserved: int = 0
    limit: int | None = None  # from `shoal resize`
    changed_at: float = 0.0  # when a slice was last asked for, or arrived
    grown_at: float | None = None  # until the next loss
    cooldown_s: float = 0.0  # how long new slices must stay before the run grows onto them

    def wanted(self, allowed: Sizes) -> int:
        return allowed.nearest(self.limit or allowed.max)

    def choose(self, allowed: Sizes, now: float) -> tuple[int, ...] | None:
        """Returns the slices to run on, or None if there are too few or more are arriving."""
        ready = [held for held in self.held if held.ready]
        chosen = [held.number for held in ready if held.cordoned_until <= now]
        # Training on a cordoned slice is still better than not training.
        cordoned = [held.number for held in ready if now < held.cordoned_until < math.inf]
        chosen += cordoned[: max(0, allowed.min - len(chosen))]
        if len(chosen) >= (wanted := self.wanted(allowed)):
            return tuple(sorted(chosen[:wanted]))
        settled = now - self.changed_at >= (SETTLE_S if len(ready) == len(self.held) else WARM_UP_S)
        size = allowed.nearest(len(chosen))
        return tuple(sorted(chosen[:size])) if settled and len(chosen) >= size else None

    def may_grow(self, now: float) -> bool:
        return now - self.changed_at >= self.cooldown_s

    def is_short(self, allowed: Sizes, now: float) -> bool:
        return len(self.held) < allowed.min and now - self.changed_at >= SHORTAGE_AFTER_S

    def surplus(self, in_use: Collection[int]) -> list[int]:
        """Returns the idle slices to release: draining ones, and any beyond the reservation."""
        idle = [held for held in self.held if held.number not in in_use]
        idle.sort(key=lambda held: (held.cordoned_until, not held.ready))
        spare = self.reserved - len(in_use)
        return [h.number for i, h in enumerate(idle) if i >= spare or h.cordoned_until == math.inf]

    def granted(self, number: int, now: float) -> "Fleet":
        return replace(self, held=(*self.held, _Slice(number)), changed_at=now)

    def ready(self, number: int, now: float) -> "Fleet":
        held = tuple(replace(h, ready=True) if h.number == number else h for h in self.held)
        return replace(self, held=held, changed_at=now) if held != self.held else self

    def cordoned(self, number: int, until: float) -> "Fleet":
        held = tuple(
            replace(h, cordoned_until=max(until, h.cordoned_until)) if h.number == number else h
            for h in self.held
        )
        return replace(self, held=held)

    def without(self, numbers: Collection[int]) -> "Fleet":
        return replace(self, held=tuple(held for held in self.held if held.number not in numbers))

    def after_loss(self, now: float) -> "Fleet":
        """Doubles the cooldown if the loss comes soon after growing, and otherwise resets it."""
        if self.grown_at is None:
            return self
        longer = min(MAX_COOLDOWN_S, max(MIN_COOLDOWN_S, 2 * self.cooldown_s))
        return replace(
            self, grown_at=None, cooldown_s=longer if now - self.grown_at < STABLE_S else 0
        )
