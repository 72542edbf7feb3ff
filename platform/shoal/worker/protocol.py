"""What the coordinator tells a worker, and what comes back. No tensor passes this way."""

import struct
from dataclasses import dataclass
from typing import Literal, NamedTuple

from pydantic import BaseModel

from shoal.job.schema import Job
from shoal.job.spec import StageSpec
from shoal.rundir.lease import Lease
from shoal.tracking.events import Measured, Notice, Profiled, StageStarted, Stepped, Tabulated

Phase = Literal[
    "start", "connect", "restore", "compile", "step", "evaluate", "snapshot", "save", "trace"
]
MemoryKind = Literal["device", "host"]
FORK_ANSWER = struct.Struct("i")  # from a fork server to its host


class SnapshotId(NamedTuple):
    step: int
    generation: int


@dataclass(frozen=True)
class Share:
    """One host's shards in a snapshot. Hosts that are replicas of each other have the same index.

    Its buffer holds the tiles, and from `table_at` on a table of them, which `checksum` covers.
    """

    snapshot: SnapshotId
    index: int
    count: int  # of different shares, which together are the snapshot
    size: int
    table_at: int
    checksum: int


class Assignment(BaseModel):
    """One worker's part in a generation: train from after `restore_step` to `last_step`."""

    job: Job
    specs: list[StageSpec]
    launch_token: str  # random, and new each time a coordinator starts
    lease: Lease
    generation: int
    restore_step: int  # 0: from the beginning
    snapshot: SnapshotId | None = None  # of that step; without one, its checkpoint is restored
    saved_step: int = 0  # of the last checkpoint
    save_first: bool = False  # that step's checkpoint is still to be written
    unsaved_s: float = 0.0  # since the last checkpoint
    last_step: int
    slices: int
    oom_retries: tuple[int, ...] = ()  # a stage's index, for each time that it ran out of memory
    rank: int
    node: str  # this host's address
    rendezvous: str  # rank 0's, with a port
    environment: dict[str, str]
    buddy: int | None = None  # the rank that keeps a copy of this one's share of each snapshot
    debug: bool = False  # one process has all the devices, and is the coordinator too


@dataclass(frozen=True)
class Progress:
    """A rank entered a phase, or is about to wait for its peers. All send the same sequence."""

    phase: Phase
    count: int = 0  # its place in that sequence, since a host passes on only the latest


@dataclass(frozen=True)
class Pace:
    """A rank's own speed, which the step time hides. Each figure is the best of several."""

    input_s: float  # to read a batch
    probe_s: float | None  # for a small matmul on its slowest device


@dataclass(frozen=True)
class Attempting:
    """A rank starts a stage, or starts it again."""

    stage: int
    has_fallback: bool  # `memory.mode: auto` has a smaller setting to try next
    slowest_step_s: float = 0.0  # what a step would take if the devices were used very badly


@dataclass(frozen=True)
class Snapshotting:
    """Rank 0 has reported all there is of this step, so a run may resume from its snapshot."""

    step: int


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
    in_memory: bool = False  # a snapshot, not a checkpoint


@dataclass(frozen=True)
class AwaitingStorage:
    """A rank is retrying a request to a bucket."""

    reason: str


@dataclass(frozen=True)
class Noticed:
    """This rank got SIGTERM. All ranks will save at a step that they agree on."""


@dataclass(frozen=True)
class Raised:
    error: str
    permanent: bool  # another try cannot help
    exhausted: MemoryKind | None = None
    storage: bool = False  # the storage failed, not the program
    is_users: bool = False  # a mistake in the user's code, whose file and line `error` starts with


@dataclass(frozen=True)
class Exited:
    """The host saw its worker exit. Workers never do so by themselves, so this is a fault."""

    code: int
    out_of_memory: bool = False


@dataclass(frozen=True)
class Stopped:
    """The host has killed its worker and passed on all its reports, and holds these shares."""

    shares: tuple[Share, ...]


@dataclass(frozen=True)
class Vitals:
    """The host's view of its worker, sent with each heartbeat."""

    busy: bool  # computing, reading or writing
    suspended: bool


Report = (
    Progress
    | Pace
    | Attempting
    | Snapshotting
    | Saved
    | Damaged
    | AwaitingStorage
    | Noticed
    | Raised
    | Exited
    | Stopped
    | Vitals
    | StageStarted
    | Stepped
    | Measured
    | Tabulated
    | Profiled
    | Notice
)
