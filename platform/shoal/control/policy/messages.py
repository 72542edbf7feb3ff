"""What the decision function observes, and what it commands. An `Event` commands its recording."""

from dataclasses import dataclass

from shoal.control.policy.faults import Category
from shoal.tracking.events import Event, Incident, Notice
from shoal.worker.protocol import Report


@dataclass(frozen=True)
class SliceGranted:
    """Its hosts answer, and are doing their imports."""

    slice: int


@dataclass(frozen=True)
class SliceReady:
    slice: int


@dataclass(frozen=True)
class SliceDraining:
    slice: int
    cause: str


@dataclass(frozen=True)
class SliceLost:
    slice: int
    cause: str
    category: Category = "preemption"
    ago_s: float = 0.0
    out_of_memory: bool = False


@dataclass(frozen=True)
class Reported:
    generation: int
    rank: int
    report: Report


@dataclass(frozen=True)
class StopRequested:
    pass


@dataclass(frozen=True)
class ResizeRequested:
    slices: int


@dataclass(frozen=True)
class TookOver:
    """The launch before this one died, `ago_s` after its last record."""

    step: int
    ago_s: float
    unfinished: Incident | None = None


@dataclass(frozen=True)
class Paused:
    """The coordinator heard nothing for this long because it was not listening."""

    seconds: float


@dataclass(frozen=True)
class Tick:
    """Time has passed, and all that was known until now has been observed."""


SliceNews = SliceGranted | SliceReady | SliceDraining | SliceLost
Request = StopRequested | ResizeRequested
Observation = SliceNews | Reported | Request | TookOver | Paused | Notice | Tick


@dataclass(frozen=True)
class Reserve:
    """Keep asking Ray for slices until there are this many."""

    slices: int


@dataclass(frozen=True)
class Release:
    slice: int


@dataclass(frozen=True)
class Launch:
    generation: int
    slices: tuple[int, ...]
    restore_step: int
    last_step: int
    oom_retries: tuple[int, ...] = ()


@dataclass(frozen=True)
class Interrupt:
    """Have the workers save at a step that they agree on, and train no further."""


@dataclass(frozen=True)
class Kill:
    """End every worker of the live generation."""


@dataclass(frozen=True)
class Commit:
    step: int
    hosts: int
    kept: tuple[int, ...]


Command = Reserve | Release | Launch | Interrupt | Kill | Commit | Event
