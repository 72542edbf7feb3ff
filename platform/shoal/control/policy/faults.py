"""What went wrong, and how often a run may try again."""

import signal
from dataclasses import dataclass
from typing import Literal

from shoal.job.cluster import Cluster
from shoal.worker.protocol import Exited, MemoryKind, Raised

Category = Literal["preemption", "failure"]
# Tries at once, and the longest wait. Preemptions come in bursts, and waiting cures none.
_BACK_OFF: dict[Category, tuple[int, float]] = {"failure": (1, 60.0), "preemption": (3, 30.0)}


@dataclass(frozen=True)
class Fault:
    category: Category
    cause: str
    at: float
    permanent: bool = False  # another try cannot help
    may_be_secondary: bool = False  # ranks raise or abort when a peer dies
    exhausted: MemoryKind | None = None

    @classmethod
    def of(cls, rank: int, report: Exited | Raised, now: float) -> "Fault":
        worker = f"the worker of rank {rank}"
        if isinstance(report, Raised):
            cause = f"rank {rank}: {report.error}"
            return cls("failure", cause, now, report.permanent, True, report.exhausted)
        if report.out_of_memory:
            cause = f"{worker} was killed because its host ran out of memory"
            return cls("failure", cause, now, exhausted="host")
        if -report.code not in set(signal.Signals):
            return cls(
                "failure", f"{worker} exited with code {report.code}", now, may_be_secondary=True
            )
        cause = f"{worker} was killed by {signal.Signals(-report.code).name}"
        if -report.code in (signal.SIGKILL, signal.SIGTERM):
            return cls("preemption", cause, now)
        return cls("failure", cause, now, may_be_secondary=-report.code == signal.SIGABRT)


@dataclass(frozen=True)
class RetryBudget:
    """The faults since the run last got further than ever before. Only those use up a budget."""

    furthest_step: int = 0
    faults: tuple[Fault, ...] = ()

    def reaching(self, step: int) -> "RetryBudget":
        return RetryBudget(step) if step > self.furthest_step else self

    def adding(self, fault: Fault) -> "RetryBudget":
        return RetryBudget(self.furthest_step, (*self.faults, fault))

    def correcting(self, fault: Fault) -> "RetryBudget":
        """With the true cause of the latest fault."""
        return RetryBudget(self.furthest_step, (*self.faults[:-1], fault))

    def verdict(self, cluster: Cluster) -> str | None:
        """Why to give up, if the latest fault was one too many."""
        if not self.faults:
            return None
        latest, count = self.faults[-1], self._count
        budget = cluster.max_failures if latest.category == "failure" else cluster.max_preemptions
        tries = f"{latest.category} number {count} without getting past step {self.furthest_step}"
        return f"{latest.cause} ({tries})" if count > budget else None

    @property
    def back_off_s(self) -> float:
        at_once, longest_s = _BACK_OFF[self.faults[-1].category]
        return min(longest_s, 2 ** min(max(0, self._count - at_once), 10) - 1)

    @property
    def _count(self) -> int:
        return sum(fault.category == self.faults[-1].category for fault in self.faults)
