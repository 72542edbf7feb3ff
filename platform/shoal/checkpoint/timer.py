"""`checkpoint.every_seconds`, for ranks whose clocks differ and which must save the same step."""

import time
from collections.abc import Callable


class SaveTimer:
    """Rank 0 reads its clock at steps agreed in advance, each about halfway to the deadline."""

    def __init__(
        self,
        period_s: float | None,
        broadcast: Callable[[int], int],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._period_s, self._broadcast, self._clock = period_s, broadcast, clock
        self.restart(0)

    def restart(self, step: int, unsaved_s: float = 0.0) -> None:
        """Call after each save, and before a stage's first step."""
        self._read_at = self._clock()
        self._started_at = self._read_at - unsaved_s
        self._first_step = self._read_step = step
        self._stride = 1

    def is_due(self, step: int) -> bool:
        if self._period_s is None or step < self._read_step + self._stride:
            return False
        now = self._clock()
        left_s = self._period_s - (now - self._started_at)
        step_s = max(1e-9, now - self._read_at) / (step - self._read_step)
        seen = step - self._first_step  # the first are only queued, and so seem fast
        stride = max(1, min(seen, int(left_s / step_s)) // 2) if left_s > 0 else 0
        self._read_step, self._read_at, self._stride = step, now, self._broadcast(stride)
        return self._stride == 0
