"""Faults, and the retry budget that limits how often a run restarts after them."""

import re
import signal
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Literal

from shoal.control.policy.hosts import Node
from shoal.job.cluster import Cluster
from shoal.worker.protocol import Exited, MemoryKind, Raised

Category = Literal["preemption", "failure", "storage"]
# The retries that need no wait, and the longest wait. Preemptions come in bursts.
_BACKOFF: dict[Category, tuple[int, float]] = {
    "failure": (1, 60.0),
    "preemption": (3, 30.0),
    "storage": (0, 15.0),
}
# What Gloo, NCCL and JAX's coordination service say to the ranks that outlive another.
_LOST_A_PEER = re.compile(
    r"by peer|connection (reset|closed|refused)|socket closed|broken pipe|remote (process|peer)"
    r"|coordination.?service|(gloo|nccl|megascale).*(timed? ?out|deadline)",
    re.I,
)
_NO_ROOM = re.compile(r"no space|quota|too large|storage.?full", re.I)


@dataclass(frozen=True)
class Fault:
    category: Category
    cause: str
    at: float
    permanent: bool = False  # a retry cannot help
    may_be_secondary: bool = False  # ranks raise or abort when a peer dies
    exhausted: MemoryKind | None = None  # the memory that ran out
    ranks: frozenset[int] = frozenset()  # those whose hosts may have caused it
    nodes: frozenset[Node] = frozenset()  # those that are blamed, once that is settled
    detail: str | None = None  # what the run fails with, if that is more than the cause

    @classmethod
    def of(cls, rank: int, report: Exited | Raised, now: float) -> "Fault":
        worker, itself = f"the worker of rank {rank}", frozenset({rank})
        if isinstance(report, Raised) and report.is_users:
            cause = f"the job's own code raised an error on rank {rank}"
            remedy = "Fix it, and the same command resumes. Add --debug to use a debugger."
            detail = f"{report.error}\n{remedy}"
            return cls("failure", cause, now, permanent=True, may_be_secondary=True, detail=detail)
        if isinstance(report, Raised):
            category: Category = "storage" if report.storage else "failure"
            excuse = (_NO_ROOM if report.storage else _LOST_A_PEER).search(report.error)
            cause, ranks = f"rank {rank}: {report.error}", frozenset() if excuse else itself
            return cls(category, cause, now, report.permanent, True, report.exhausted, ranks)
        if report.out_of_memory:
            cause = f"{worker} was killed because its host ran out of memory"
            return cls("failure", cause, now, exhausted="host", ranks=itself)
        if -report.code not in set(signal.Signals):
            cause = f"{worker} exited with code {report.code}"
            return cls("failure", cause, now, may_be_secondary=True, ranks=itself)
        cause = f"{worker} was killed by {signal.Signals(-report.code).name}"
        if -report.code in (signal.SIGKILL, signal.SIGTERM):
            return cls("preemption", cause, now)
        aborted = -report.code == signal.SIGABRT
        return cls("failure", cause, now, may_be_secondary=aborted, ranks=itself)

    @property
    def symptom(self) -> str:
        """The cause, without what tells one rank or host from another."""
        return re.sub(r"0x[0-9a-f]+|\d+( and \d+ more)?", "", self.cause)[:80]

    def or_root_cause(self, later: "Fault") -> "Fault":
        """Returns the likelier cause of two faults that came within a moment of each other."""
        if later.permanent and not self.permanent:
            return later
        if self.category == "failure" and later.category == "storage":
            return later  # a rank whose write fails takes its peers' saves with it
        if self.category == "failure" and later.ranks and not self.ranks:
            return later
        # Peers abort when a rank does, but they do not raise its error.
        is_alike = later.symptom == self.symptom and "SIGABRT" not in later.cause
        return replace(self, ranks=self.ranks | later.ranks) if is_alike else self


@dataclass(frozen=True)
class RetryBudget:
    """Counts the faults since the run last passed its furthest step; progress resets the count."""

    furthest_step: int = 0
    faults: tuple[Fault, ...] = ()

    def after_step(self, step: int) -> "RetryBudget":
        return RetryBudget(step) if step > self.furthest_step else self

    def after_fault(self, fault: Fault) -> "RetryBudget":
        return RetryBudget(self.furthest_step, (*self.faults, fault))

    def with_latest(self, fault: Fault) -> "RetryBudget":
        """Replaces the latest fault, of which more has become known."""
        return RetryBudget(self.furthest_step, (*self.faults[:-1], fault))

    def exceeded(self, cluster: Cluster, cordoned: Collection[Node]) -> str | None:
        """Returns the reason to give up, if the latest fault went over its budget."""
        if not self.faults or (latest := self.faults[-1]).category == "storage":
            return None
        count = self._count(cordoned)
        budget = cluster.max_failures if latest.category == "failure" else cluster.max_preemptions
        tries = f"{latest.category} number {count} without getting past step {self.furthest_step}"
        key = "max_failures" if latest.category == "failure" else "max_preemptions"
        remedy = f"Fix the cause or raise cluster.{key}, and the same command resumes"
        return f"{latest.cause} ({tries}). {remedy}" if count > budget else None

    def backoff_s(self, cordoned: Collection[Node]) -> float:
        immediate, longest_s = _BACKOFF[self.faults[-1].category]
        return min(longest_s, 2 ** min(max(0, self._count(cordoned) - immediate), 10) - 1)

    def _count(self, cordoned: Collection[Node]) -> int:
        """The faults of a node that is now left out are forgiven."""
        alike = (fault for fault in self.faults if fault.category == self.faults[-1].category)
        return sum(not (fault.nodes and fault.nodes.issubset(cordoned)) for fault in alike)
