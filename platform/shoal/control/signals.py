"""What the decision function observes, and what it commands. An `Event` commands its recording."""

from dataclasses import dataclass

from shoal.messages import Report
from shoal.tracking.events import Event, Notice


@dataclass(frozen=True)
class SliceReady:
    slice: int


@dataclass(frozen=True)
class SliceLost:
    slice: int
    cause: str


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
class Tick:
    pass


Observation = SliceReady | SliceLost | Reported | StopRequested | ResizeRequested | Notice | Tick


@dataclass(frozen=True)
class Reserve:
    """Hold this many slices, or ask Ray for them."""

    slices: int


@dataclass(frozen=True)
class Launch:
    generation: int
    slices: tuple[int, ...]
    restore_step: int
    last_step: int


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


Command = Reserve | Launch | Interrupt | Kill | Commit | Event
