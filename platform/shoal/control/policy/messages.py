"""The state machine's inputs (observations) and outputs (commands).

A journal `Event` is also a command: it tells the coordinator to record that event.
"""

from dataclasses import dataclass, field
from typing import Any

from shoal.control.policy.faults import Category
from shoal.control.policy.hosts import HostId, Node
from shoal.control.policy.snapshots import Holders
from shoal.tracking.events import Event, Incident, Notice
from shoal.worker.protocol import Report, SnapshotId


@dataclass(frozen=True)
class SliceGranted:
    """Ray has placed a slice. Its hosts reply, but are still importing."""

    slice: int
    nodes: tuple[Node, ...]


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
    bundle: int | None = None  # only this host is gone, and the slice is granted again once whole


@dataclass(frozen=True)
class HostFailedToStart:
    node: Node
    cause: str


@dataclass(frozen=True)
class NodesListed:
    """The ids of the cluster's nodes that are large enough for a host."""

    ids: frozenset[str]


@dataclass(frozen=True)
class WorkersStarted:
    generation: int
    hosts: list[dict[str, Any]]


@dataclass(frozen=True)
class Reported:
    """A worker, or the host that watches it, sent a report."""

    generation: int
    rank: int
    report: Report


@dataclass(frozen=True)
class CommitWritten:
    step: int


@dataclass(frozen=True)
class StorageChanged:
    """The coordinator's own use of the run directory has begun to fail, or works again."""

    failure: str | None


@dataclass(frozen=True)
class StopRequested:
    pass


@dataclass(frozen=True)
class ResizeRequested:
    slices: int


@dataclass(frozen=True)
class UncordonRequested:
    node_id: str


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


SliceChange = SliceGranted | SliceReady | SliceDraining | SliceLost
FromCluster = SliceChange | HostFailedToStart | NodesListed | WorkersStarted | Reported
Request = StopRequested | ResizeRequested | UncordonRequested
Observation = FromCluster | CommitWritten | StorageChanged | Request | TookOver | Paused | Notice


@dataclass(frozen=True)
class Reserve:
    """Keep asking Ray for slices until there are this many."""

    slices: int


@dataclass(frozen=True)
class Release:
    slice: int


@dataclass(frozen=True)
class Exclude:
    """Take no new slice on these nodes, and only on these."""

    node_ids: frozenset[str]


@dataclass(frozen=True)
class ListNodes:
    pass


@dataclass(frozen=True)
class Launch:
    """Start a generation of workers on these hosts, which are in the order of their ranks."""

    generation: int
    hosts: tuple[HostId, ...]
    restore_step: int
    last_step: int
    buddies: tuple[int | None, ...]
    snapshot: SnapshotId | None = None
    holders: Holders = field(default_factory=dict)
    saved_step: int = 0
    save_first: bool = False
    unsaved_s: float = 0.0
    oom_retries: tuple[int, ...] = ()

    @property
    def slices(self) -> tuple[int, ...]:
        return tuple(dict.fromkeys(host.slice for host in self.hosts))


@dataclass(frozen=True)
class Interrupt:
    """Begin a graceful stop: the workers agree on a step, save it, and train no further."""


@dataclass(frozen=True)
class Kill:
    """End every worker of the live generation. Each host then reports `Stopped`."""


@dataclass(frozen=True)
class Commit:
    """Mark a checkpoint as complete, and then observe `CommitWritten`."""

    step: int
    manifests: tuple[int, ...]  # each rank's checksum


@dataclass(frozen=True)
class Prune:
    """Delete all checkpoints but these."""

    kept: tuple[int, ...]


ToCluster = Reserve | Release | Exclude | ListNodes | Launch | Interrupt | Kill
Command = ToCluster | Commit | Prune | Event
