"""The state of the coordinator's state machine.

A generation is one set of workers joined into one JAX program. It is never repaired: after any
fault all of it is killed, and the next starts from the newest snapshot or checkpoint.

What grows with the hosts is kept in persistent maps, so that no report costs a copy of it.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from rpds import HashTrieMap, HashTrieSet

from shoal.control.policy.faults import Fault, RetryBudget
from shoal.control.policy.fleet import Fleet
from shoal.control.policy.hosts import HostId, Node
from shoal.control.policy.outage import Outage
from shoal.control.policy.rules import Rules, Sizes
from shoal.control.policy.snapshots import Snapshots
from shoal.control.policy.watchdog import Watchdog
from shoal.tracking import events
from shoal.worker.protocol import Pace

_STARTING = events.StateChanged("starting")


@dataclass(frozen=True)
class Generation:
    number: int
    hosts: tuple[HostId, ...]  # by rank
    nodes: tuple[Node, ...]  # by rank
    slices: frozenset[int]
    allowed: Sizes
    last_step: int
    watchdog: Watchdog
    step: int  # the latest finished
    stepped_at: float | None = None
    skipped_steps: int = 0  # in a row
    # Each rank's checksum by step, until all ranks have saved that step.
    saved: HashTrieMap[int, HashTrieMap[int, int]] = field(default_factory=HashTrieMap)
    paces: HashTrieMap[int, Pace] = field(default_factory=HashTrieMap)
    paces_checked_at: float = 0.0
    interrupted: bool = False  # a graceful stop has begun
    preemption: str | None = None  # the cause, once one of its slices has had a notice
    suspected: Fault | None = None  # possibly secondary, so it waits briefly for a root cause
    fallback_stage: int | None = None  # its stage, if that has a smaller memory setting left to try
    # Once it is killed: the hosts that have yet to say what they hold, and the fault to judge then.
    awaited: HashTrieSet[HostId] | None = None
    ended_by: Fault | None = None


@dataclass(frozen=True)
class Cordons:
    reasons: dict[Node, str] = field(default_factory=dict)  # of the nodes that are left out
    blamed_at: HashTrieMap[Node, float] = field(default_factory=HashTrieMap)
    causes: dict[Node, Fault] = field(default_factory=dict)  # of this launch's cordons
    excused_at: dict[str, float] = field(default_factory=dict)  # the program's own symptoms
    cluster: frozenset[str] = frozenset()  # the ids of the nodes that could take a host
    short_since: float | None = None  # while the run has too few slices

    @classmethod
    def of(cls, listed: list[dict[str, str]]) -> Cordons:
        """Takes over those of the last launch."""
        return cls({Node(each["node"], each["node_id"]): each["reason"] for each in listed})


@dataclass(frozen=True)
class Storage:
    failure: str | None = None  # of the coordinator's own reads and writes
    awaited_at: float = -math.inf  # when a worker last waited for it
    owes_save: bool = False  # it failed a worker, and has taken no checkpoint since


@dataclass
class State:
    """No field's value is ever changed in place, so a shallow copy keeps the state as it was."""

    rules: Rules
    checkpoints: tuple[int, ...] = ()  # committed, ascending
    incidents: int = 0
    cordons: Cordons = field(default_factory=Cordons)
    published: events.StateChanged = _STARTING  # the latest in the journal
    stop_asked_at: float | None = None

    fleet: Fleet = field(default_factory=Fleet)
    generation: Generation | None = None
    generations: int = 0
    ranks: tuple[HostId, ...] = ()  # the hosts that were launched last, in the order to keep
    stragglers: dict[Node, str] = field(default_factory=dict)

    snapshots: Snapshots = field(default_factory=Snapshots)
    committing: tuple[int, ...] = ()  # saved by all ranks, and waiting for the storage
    rescued_step: int = 0
    saved_at: float | None = None
    storage: Storage = field(default_factory=Storage)

    outage: Outage | None = None
    retries: RetryBudget = field(default_factory=RetryBudget)
    not_before: float = 0.0  # the end of the backoff
    oom_retries: tuple[int, ...] = ()  # a stage's index, for each time that it ran out of memory

    @property
    def committed_step(self) -> int:
        return max(self.checkpoints, default=0)

    @property
    def saved_step(self) -> int:
        return max(self.committing, default=self.committed_step)

    @property
    def live(self) -> Generation | None:
        """The generation, unless it has been killed."""
        return self.generation if self.generation and self.generation.awaited is None else None

    @property
    def stopping(self) -> bool:
        return self.stop_asked_at is not None

    @property
    def ended(self) -> bool:
        return self.published.state in events.ENDED
