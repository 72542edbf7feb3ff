"""Detects hangs, and tells them from slow work. A collective with a stuck peer never raises."""

from dataclasses import dataclass, replace

from shoal.tracking.events import StageStarted, Stepped
from shoal.worker.protocol import Phase, Progress, Report, Vitals

_MIN_TIMEOUT_S = 60.0
_TIMEOUT_STEPS = 10
_FIRST_STEP_S = 1800.0  # the timeout while no step time is known
_MAX_BUSY_S = 3600.0  # a rank that is busy for longer without a report is only spinning
_ON_DEVICE = ("step", "evaluate")  # CPU use is no progress here: a waiting rank may spin


@dataclass(frozen=True)
class _Rank:
    phase: Phase = "start"
    reports: int = 0  # `Progress` reports so far
    suspended: bool = False


@dataclass(frozen=True)
class Watchdog:
    ranks: tuple[_Rank, ...]
    progressed_at: float
    reported_at: float
    step_time_s: float | None = None

    @classmethod
    def start(cls, ranks: int, now: float) -> "Watchdog":
        return cls((_Rank(),) * ranks, now, now)

    @property
    def phase(self) -> Phase:
        return self.ranks[0].phase

    def on_report(self, rank: int, report: Report, now: float) -> "Watchdog":
        known = self.ranks[rank]
        match report:
            case Progress(phase):
                updated = self._with(rank, _Rank(phase, known.reports + 1))
                return replace(updated, progressed_at=now, reported_at=now)
            case StageStarted():  # its steps may be slower than the last one's
                return replace(self, step_time_s=None)
            case Stepped(values=values):
                return replace(self, progressed_at=now, step_time_s=values["step_time_s"])
            case Vitals(busy, suspended):
                updated = self._with(rank, replace(known, suspended=suspended))
                plausible = known.phase not in _ON_DEVICE and now - self.reported_at < _MAX_BUSY_S
                working = busy and plausible and rank in updated._stragglers()
                return replace(updated, progressed_at=now) if working else updated
        return self

    def extended(self, seconds: float, now: float) -> "Watchdog":
        """Moves the deadline back by time in which the coordinator could not observe."""
        return replace(self, progressed_at=min(now, self.progressed_at + seconds))

    def hang(self, timeout_s: float | None, now: float) -> str | None:
        """Describes the hang, if there has been no progress for longer than the timeout."""
        if timeout_s is None:
            timeout_s = max(_MIN_TIMEOUT_S, _TIMEOUT_STEPS * (self.step_time_s or 0))
            if self.step_time_s is None and self.phase == "step":
                timeout_s = _FIRST_STEP_S
        if now - self.progressed_at <= timeout_s:
            return None
        first, *others = self._stragglers()
        who = f"rank {first} and {len(others)} more" if others else f"rank {first}"
        return f"{who} hung in {self.ranks[first].phase} for {timeout_s:.0f} s"

    def _stragglers(self) -> list[int]:
        """Returns the ranks that are furthest behind. The others may only be busy-waiting."""
        lateness = [(not rank.suspended, rank.reports) for rank in self.ranks]
        latest = min(lateness)
        return [rank for rank, late in enumerate(lateness) if late == latest]

    def _with(self, rank: int, known: _Rank) -> "Watchdog":
        if known == self.ranks[rank]:
            return self
        return replace(self, ranks=(*self.ranks[:rank], known, *self.ranks[rank + 1 :]))
