"""Detects hangs, and tells them from slow work. A collective with a stuck peer never raises."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace

from rpds import HashTrieMap

from shoal.control.policy.faults import Fault
from shoal.job.cluster import Cluster
from shoal.tracking.events import Stepped
from shoal.worker.protocol import Attempting, AwaitingStorage, Phase, Progress, Report, Vitals

_MIN_TIMEOUT_S = 60.0
_TIMEOUT_STEPS = 10
_FIRST_STEP_S = 1800.0  # the least timeout while no step time is known
_ACCELERATORS_S = 900.0  # drivers free a dead worker's memory, and wait idly for each other
_MAX_BUSY_S = 3600.0  # a rank that is busy for longer without a report is only spinning
_ON_DEVICE = ("step", "evaluate")  # CPU use is no progress here: a waiting rank may spin


@dataclass(frozen=True)
class _Rank:
    phase: Phase = "start"
    count: int = 0  # of its `Progress` reports
    suspended: bool = False
    busy_at: float = -math.inf


@dataclass(frozen=True)
class Watchdog:
    size: int
    progressed_at: float
    ranks: HashTrieMap[int, _Rank] = field(default_factory=HashTrieMap)
    step_time_s: float | None = None
    first_step_s: float = _FIRST_STEP_S

    @property
    def phase(self) -> Phase:
        return self._rank(0).phase

    def on_report(self, rank: int, report: Report, now: float) -> Watchdog:
        match report:
            case Progress(phase, count):
                return replace(
                    self, ranks=self.ranks.insert(rank, _Rank(phase, count)), progressed_at=now
                )
            case Vitals(busy, suspended):
                known = self._rank(rank)
                is_work = busy and known.phase not in _ON_DEVICE
                if is_work or suspended != known.suspended:
                    known = replace(
                        known, suspended=suspended, busy_at=now if is_work else known.busy_at
                    )
                    return replace(self, ranks=self.ranks.insert(rank, known))
            case Attempting(slowest_step_s=slowest_s) if rank == 0:  # a stage's steps may be slower
                return replace(self, step_time_s=None, first_step_s=max(_FIRST_STEP_S, slowest_s))
            case Stepped(values=values):
                return replace(self, progressed_at=now, step_time_s=values["step_time_s"])
            case AwaitingStorage():
                return replace(self, progressed_at=now)
        return self

    def extended(self, seconds: float, now: float) -> Watchdog:
        """Moves the deadline back by time in which the workers could not be expected to report."""
        return replace(self, progressed_at=min(now, self.progressed_at + seconds))

    def hang(self, cluster: Cluster, now: float) -> Fault | None:
        """Returns the hang, if there has been no progress for longer than the timeout."""
        timeout_s = cluster.hang_timeout_s or self._default_timeout_s(cluster)
        if now - self.progressed_at <= timeout_s:
            return None
        # Only the ranks that are furthest behind count. The others may be busy-waiting for them.
        ranks = [self._rank(rank) for rank in range(self.size)]
        least = min((not rank.suspended, rank.count) for rank in ranks)
        behind = [n for n, rank in enumerate(ranks) if (not rank.suspended, rank.count) == least]
        busy_at = min(max(ranks[n].busy_at for n in behind), self.progressed_at + _MAX_BUSY_S)
        if now - (since := max(self.progressed_at, busy_at)) <= timeout_s:
            return None
        first, others = behind[0], len(behind) - 1
        who = f"rank {first} and {others} more" if others else f"rank {first}"
        cause = f"{who} hung in {ranks[first].phase} for {timeout_s:.0f} s"
        return Fault("failure", cause, since, ranks=frozenset(behind))

    def _default_timeout_s(self, cluster: Cluster) -> float:
        if self.phase in ("start", "connect") and cluster.accelerator != "cpu":
            return _ACCELERATORS_S
        if self.step_time_s is None and self.phase == "step":
            return self.first_step_s
        return max(_MIN_TIMEOUT_S, _TIMEOUT_STEPS * (self.step_time_s or 0))

    def _rank(self, rank: int) -> _Rank:
        return self.ranks.get(rank) or _Rank()
