"""Faults, and the retry budget that limits how often a run restarts after them."""

import signal
from dataclasses import dataclass
from typing import Literal

from shoal.job.cluster import Cluster
from shoal.worker.protocol import Exited, MemoryKind, Raised

Category = Literal["preemption", "failure"]
# The retries that need no wait, and the longest wait. Preemptions come in bursts.
_BACKOFF: dict[Category, tuple[int, float]] = {"failure": (1, 60.0), "preemption": (3, 30.0)}


@dataclass(frozen=True)
class Fault:
    category: Category
    cause: str
    at: float
    permanent: bool = False  # a retry cannot help
    may_be_secondary: bool = False  # ranks raise or abort when a peer dies
    exhausted: MemoryKind | None = None  # the memory that ran out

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
            cause = f"{worker} exited with code {report.code}"
            return cls("failure", cause, now, may_be_secondary=True)
        cause = f"{worker} was killed by {signal.Signals(-report.code).name}"
        if -report.code in (signal.SIGKILL, signal.SIGTERM):
            return cls("preemption", cause, now)
        return cls("failure", cause, now, may_be_secondary=-report.code == signal.SIGABRT)


@dataclass(frozen=True)
class RetryBudget:
    """Counts the faults since the run last passed its furthest step; progress resets the count."""

    furthest_step: int = 0
    faults: tuple[Fault, ...] = ()

    def after_step(self, step: int) -> "RetryBudget":
        return RetryBudget(step) if step > self.furthest_step else self

    def after_fault(self, fault: Fault) -> "RetryBudget":
        return RetryBudget(self.furthest_step, (*self.faults, fault))

    def with_root_cause(self, fault: Fault) -> "RetryBudget":
        """Replaces the latest fault, which turned out to be secondary to this one."""
        return RetryBudget(self.furthest_step, (*self.faults[:-1], fault))

    def exceeded(self, cluster: Cluster) -> str | None:
        """Returns the reason to give up, if the latest fault went over its budget."""
        if not self.faults:
            return None
        latest, count = self.faults[-1], self._count
        budget = cluster.max_failures if latest.category == "failure" else cluster.max_preemptions
        tries = f"{latest.category} number {count} without getting past step {self.furthest_step}"
        return f"{latest.cause} ({tries})" if count > budget else None

    @property
    def backoff_s(self) -> float:
        immediate, longest_s = _BACKOFF[self.faults[-1].category]
        return min(longest_s, 2 ** min(max(0, self._count - immediate), 10) - 1)

    @property
    def _count(self) -> int:
        return sum(fault.category == self.faults[-1].category for fault in self.faults)
