"""What the coordinator tells a worker, and what comes back. No tensor passes this way."""

import struct
from dataclasses import dataclass
from typing import Literal

from pydantic import BaseModel

from shoal.job.schema import Job
from shoal.job.spec import StageSpec
from shoal.rundir.lease import Lease
from shoal.tracking.events import Measured, Notice, Profiled, StageStarted, Stepped, Tabulated

Phase = Literal["start", "connect", "restore", "compile", "step", "evaluate", "save"]
MemoryKind = Literal["device", "host"]
FORK_ANSWER = struct.Struct("i")  # from a fork server to its host


class Assignment(BaseModel):
    """One worker's part in a generation: train from after `restore_step` to `last_step`."""

    job: Job
    specs: list[StageSpec]
    launch_token: str  # random, and new each time a coordinator starts
    lease: Lease
    generation: int
    restore_step: int  # 0: from the beginning
    last_step: int
    slices: int
    oom_retries: tuple[int, ...] = ()  # a stage's index, for each time that it ran out of memory
    rank: int
    node: str  # this host's address
    rendezvous: str  # rank 0's, with a port
    environment: dict[str, str]


@dataclass(frozen=True)
class Progress:
    """A rank entered a phase, or is about to wait for its peers. All send the same sequence."""

    phase: Phase


@dataclass(frozen=True)
class Attempting:
    """A rank starts a stage, or starts it again."""

    stage: int
    has_fallback: bool  # `memory.mode: auto` has a smaller setting to try next


@dataclass(frozen=True)
class Saved:
    """A rank's share of a checkpoint is written and checksummed."""

    step: int
    last: bool  # the generation trains no further
    checksum: int  # of this rank's list of files


@dataclass(frozen=True)
class Damaged:
    step: int
    reason: str


@dataclass(frozen=True)
class Noticed:
    """This rank got SIGTERM. All ranks will save at a step that they agree on."""


@dataclass(frozen=True)
class Raised:
    error: str
    permanent: bool  # another try cannot help
    exhausted: MemoryKind | None = None


@dataclass(frozen=True)
class Exited:
    """The host saw its worker exit. Workers never do so by themselves, so this is a fault."""

    code: int
    out_of_memory: bool = False


@dataclass(frozen=True)
class Vitals:
    """The host's view of its worker, sent about once a second."""

    busy: bool  # computing, reading or writing
    suspended: bool


Report = (
    Progress
    | Attempting
    | Saved
    | Damaged
    | Noticed
    | Raised
    | Exited
    | Vitals
    | StageStarted
    | Stepped
    | Measured
    | Tabulated
    | Profiled
    | Notice
)
