"""Tells a hang from slow work. A collective whose peer is stuck never raises."""

from dataclasses import dataclass, replace

from shoal.tracking.events import StageStarted, Stepped
from shoal.worker.protocol import Phase, Progress, Report, Vitals

_SHORTEST_TIMEOUT_S = 60.0
_STEP_TIMES = 10
_FIRST_STEP_S = 1800.0  # before there is a step time to go by
_LONGEST_WORK_S = 3600.0  # a rank that is busy for longer in one place only spins
_ON_DEVICE = ("step", "evaluate")  # these prove themselves by ending: a waiting rank may spin


@dataclass(frozen=True)
class _Rank:
    phase: Phase = "start"
    marks: int = 0  # `Progress` reports so far
    suspended: bool = False


@dataclass(frozen=True)
class Watchdog:
    ranks: tuple[_Rank, ...]
    progressed_at: float
    marked_at: float
    step_time_s: float | None = None

    @classmethod
    def start(cls, ranks: int, now: float) -> "Watchdog":
        return cls((_Rank(),) * ranks, now, now)

    @property
    def phase(self) -> Phase:
        return self.ranks[0].phase

    def hear(self, rank: int, report: Report, now: float) -> "Watchdog":
        known = self.ranks[rank]
        match report:
            case Progress(phase):
                heard = self._with(rank, _Rank(phase, known.marks + 1))
                return replace(heard, progressed_at=now, marked_at=now)
            case StageStarted():  # its steps may be slower than the last one's
                return replace(self, step_time_s=None)
            case Stepped(values=values):
                return replace(self, progressed_at=now, step_time_s=values["step_time_s"])
            case Vitals(busy, suspended):
                heard = self._with(rank, replace(known, suspended=suspended))
                plausible = known.phase not in _ON_DEVICE and now - self.marked_at < _LONGEST_WORK_S
                working = busy and plausible and rank in heard._laggards()
                return replace(heard, progressed_at=now) if working else heard
        return self

    def excusing(self, seconds: float, now: float) -> "Watchdog":
        return replace(self, progressed_at=min(now, self.progressed_at + seconds))

    def verdict(self, timeout_s: float | None, now: float) -> str | None:
        """What hangs, if nothing has moved for too long."""
        if timeout_s is None:
            timeout_s = max(_SHORTEST_TIMEOUT_S, _STEP_TIMES * (self.step_time_s or 0))
            if self.step_time_s is None and self.phase == "step":
                timeout_s = _FIRST_STEP_S
        if now - self.progressed_at <= timeout_s:
            return None
        first, *others = self._laggards()
        who = f"rank {first} and {len(others)} more" if others else f"rank {first}"
        return f"{who} hung in {self.ranks[first].phase} for {timeout_s:.0f} s"

    def _laggards(self) -> list[int]:
        """The ranks that are furthest behind. The others only wait for them, if busily."""
        lateness = [(not rank.suspended, rank.marks) for rank in self.ranks]
        latest = min(lateness)
        return [rank for rank, late in enumerate(lateness) if late == latest]

    def _with(self, rank: int, known: _Rank) -> "Watchdog":
        if known == self.ranks[rank]:
            return self
        return replace(self, ranks=(*self.ranks[:rank], known, *self.ranks[rank + 1 :]))
