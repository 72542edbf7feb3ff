"""The state of the coordinator's state machine.

A generation is one set of workers joined into one JAX program. It is never repaired: after any
fault all of it is killed, and the next starts from the newest committed checkpoint.
"""

from dataclasses import dataclass, field

from shoal.control.policy.faults import Fault, RetryBudget
from shoal.control.policy.fleet import Fleet
from shoal.control.policy.outage import Outage
from shoal.control.policy.rules import Rules, Sizes
from shoal.control.policy.watchdog import Watchdog
from shoal.tracking import events

_STARTING = events.StateChanged("starting")


@dataclass(frozen=True)
class Generation:
    number: int
    slices: tuple[int, ...]
    last_step: int
    watchdog: Watchdog
    step: int  # the latest finished
    stepped_at: float | None = None
    skipped_steps: int = 0  # in a row
    saved: frozenset[tuple[int, int, int]] = frozenset()  # (step, rank, checksum)
    interrupted: bool = False  # a graceful stop has begun
    preemption: str | None = None  # the cause, once one of its slices has had a notice
    suspected: Fault | None = None  # possibly secondary, so it waits briefly for a root cause
    fallback_stage: int | None = None  # its stage, if that has a smaller memory setting left to try


@dataclass
class State:
    """Every field holds an immutable value, so a shallow copy is a snapshot."""

    rules: Rules
    checkpoints: tuple[int, ...] = ()  # committed, ascending
    incidents: int = 0
    published: events.StateChanged = _STARTING  # the latest in the journal
    stopping: bool = False

    fleet: Fleet = field(default_factory=Fleet)
    generation: Generation | None = None
    generations: int = 0

    outage: Outage | None = None
    retries: RetryBudget = field(default_factory=RetryBudget)
    not_before: float = 0.0  # the end of the backoff
    oom_retries: tuple[int, ...] = ()  # a stage's index, for each time that it ran out of memory

    @property
    def committed_step(self) -> int:
        return max(self.checkpoints, default=0)

    @property
    def allowed(self) -> Sizes:
        # A generation ends where the allowed size changes, so any of its steps would do.
        return self.rules.span_after(self.committed_step)[1]

    @property
    def ended(self) -> bool:
        return self.published.state in events.ENDED
