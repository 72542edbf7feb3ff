"""`checkpoint.snapshot_every_steps: auto`: as many snapshots as a small part of the time buys."""

import math
from collections import deque

TIME_BUDGET = 0.01
_REMEMBERED = 5


class SnapshotCosts:
    def __init__(self) -> None:
        self._costs: deque[float] = deque(maxlen=_REMEMBERED)
        self._sealing_s = 0.0

    def add(self, cost_s: float, sealing_s: float) -> None:
        """Training lost `cost_s`, and the work in the background lasted `sealing_s`."""
        self._costs.append(cost_s)
        self._sealing_s = sealing_s

    def interval(self, step_s: float) -> int:
        """Returns the steps from one snapshot to the next."""
        if not self._costs:
            return 1
        # The least cost is the true one: the first snapshots also pay for their buffers' pages.
        return math.ceil(max(min(self._costs) / TIME_BUDGET, self._sealing_s) / step_s)
