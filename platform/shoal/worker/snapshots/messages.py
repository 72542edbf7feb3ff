"""What a worker asks of its host, which owns the memory of snapshots and treats it as bytes."""

from dataclasses import dataclass
from enum import IntEnum

from shoal.worker.protocol import Share, SnapshotId

BLOCK_BYTES = 8 << 20  # the most that passes between hosts in one call


class Outcome(IntEnum):
    """Of a seal. The highest of all ranks counts."""

    SEALED = 0
    NOT_COPIED = 1  # the buddy did not answer, so the snapshot before stays
    NO_ROOM = 2


@dataclass(frozen=True)
class Claim:
    """Asks for a buffer, at the cost of any snapshot but `keep`. The reply says if one follows."""

    snapshot: SnapshotId
    index: int
    size: int
    keep: SnapshotId | None


@dataclass(frozen=True)
class Seal:
    """The claimed buffer is filled. The reply is an `Outcome`, and the CPU time that it took."""

    share: Share
    keep: SnapshotId | None
    copy_to_buddy: bool


@dataclass(frozen=True)
class Free:
    """Gives up all snapshots."""


@dataclass(frozen=True)
class OpenLocal:
    """The reply is the host's own shares of the snapshot. The buffer of each follows."""

    snapshot: SnapshotId


@dataclass(frozen=True)
class Locate:
    """The reply is some other hosts' names, each with this share of the snapshot to restore."""

    index: int


@dataclass(frozen=True)
class Fetch:
    """The reply is a block of a share on another host, or no bytes if that host has lost it."""

    host: str
    share: Share
    offset: int


Request = Claim | Seal | Free | OpenLocal | Locate | Fetch
