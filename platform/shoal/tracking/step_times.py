"""The time spent on the steps that still count, in bounded memory."""

from bisect import bisect_left, bisect_right
from dataclasses import dataclass, field

_RECENT = 1024


@dataclass
class StepTimes:
    """A running total of seconds, which can go back to an earlier step.

    Going back is exact for a recent step and for a checkpoint. Any other step's total is
    interpolated between samples, which thin out with age.
    """

    _steps: list[int] = field(default_factory=lambda: [0])
    _totals: list[float] = field(default_factory=lambda: [0.0])
    _at_checkpoints: dict[int, float] = field(default_factory=dict)

    @property
    def total_s(self) -> float:
        return self._totals[-1]

    def add(self, step: int, seconds: float) -> None:
        if step != self._steps[-1] + 1:
            self.go_to(step - 1)
        self._steps.append(step)
        self._totals.append(self._totals[-1] + seconds)
        if len(self._steps) > 2 * _RECENT:
            del self._steps[1:-_RECENT:2], self._totals[1:-_RECENT:2]

    def go_to(self, step: int) -> None:
        """Drops the steps after this one. Steps that are skipped, by `start_from`, took no time."""
        total, kept = self._total_at(step), bisect_left(self._steps, step)
        self._steps[kept:], self._totals[kept:] = [step], [total]
        self._at_checkpoints = {s: t for s, t in self._at_checkpoints.items() if s <= step}

    def keep_exact(self, checkpoints: list[int]) -> None:
        self._at_checkpoints = {s: self._total_at(s) for s in checkpoints if s <= self._steps[-1]}

    def _total_at(self, step: int) -> float:
        if step in self._at_checkpoints:
            return self._at_checkpoints[step]
        if step >= self._steps[-1]:
            return self.total_s
        below = max(0, bisect_right(self._steps, step) - 1)
        (start, stop), (low, high) = self._steps[below : below + 2], self._totals[below : below + 2]
        return low + (high - low) * (step - start) / (stop - start)
