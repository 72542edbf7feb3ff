"""The state machine's inputs (observations) and outputs (commands).

A journal `Event` is also a command: it tells the coordinator to record that event.
"""

from dataclasses import dataclass

from shoal.control.policy.faults import Category
from shoal.tracking.events import Event, Incident, Notice
from shoal.worker.protocol import Report


@dataclass(frozen=True)
class SliceGranted:
    """Ray has placed a slice. Its hosts reply, but are still importing."""

    slice: int


@dataclass(frozen=True)
class SliceReady:
    """All hosts of a slice can start a worker."""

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
    """A worker, or the host that watches it, sent a report."""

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
    """The previous coordinator died. Its last journal entry is `ago_s` old."""

    step: int
    ago_s: float
    unfinished: Incident | None = None


@dataclass(frozen=True)
class Paused:
    """The coordinator itself was stalled for this long, so the workers' silence is no hang."""

    seconds: float


@dataclass(frozen=True)
class Tick:
    """Time has passed, and every earlier observation has been delivered."""


SliceChange = SliceGranted | SliceReady | SliceDraining | SliceLost
Request = StopRequested | ResizeRequested
Observation = SliceChange | Reported | Request | TookOver | Paused | Notice | Tick


@dataclass(frozen=True)
class Reserve:
    """Keep asking Ray for slices until there are this many."""

    slices: int


@dataclass(frozen=True)
class Release:
    slice: int


@dataclass(frozen=True)
class Launch:
    """Start a generation of workers on these slices."""

    generation: int
    slices: tuple[int, ...]
    restore_step: int
    last_step: int
    oom_retries: tuple[int, ...] = ()


@dataclass(frozen=True)
class Interrupt:
    """Begin a graceful stop: the workers agree on a step, save it, and train no further."""


@dataclass(frozen=True)
class Kill:
    """End every worker of the live generation."""


@dataclass(frozen=True)
class Commit:
    """Mark a checkpoint as complete, and delete those that are not in `kept`."""

    step: int
    manifests: tuple[int, ...]  # each rank's checksum
    kept: tuple[int, ...]


Command = Reserve | Release | Launch | Interrupt | Kill | Commit | Event
