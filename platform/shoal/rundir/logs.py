"""Reads the workers' logs of a run, and what is added to them."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from shoal.rundir.directory import RunDirectory
from shoal.storage import paths
from shoal.storage.paths import AnyPath

_NAME = re.compile(r"launch-(\d+)-.*-worker-(\d+)\.log")
_RANK = re.compile(rb"^Rank (\d+) on ", re.M)  # a worker prints it as it starts
_HEAD_BYTES = 1 << 16


class _Log(NamedTuple):
    launch: int
    generation: int
    rank: int
    file: AnyPath


class WorkerLogs:
    def __init__(self, directory: RunDirectory, rank: int | None) -> None:
        self._folder, self._rank = directory.root / "logs", rank
        self._known: dict[str, _Log] = {}
        self._read: dict[_Log, int] = {}  # bytes
        self._shown: _Log | None = None

    @property
    def ranks(self) -> set[int]:
        return {log.rank for log in self._logs()}

    def new_lines(self, whole_lines_only: bool = False) -> Iterator[str]:
        """Yields what is new, oldest log first, with a heading wherever the log changes."""
        for log in (log for log in self._logs() if self._rank in (None, log.rank)):
            with log.file.open("rb") as file:
                file.seek(self._read.setdefault(log, 0))
                for line in file:
                    if whole_lines_only and not line.endswith(b"\n"):
                        break
                    if log != self._shown:
                        self._shown = log
                        yield f"==> rank {log.rank} ({log.file.name}) <=="
                    self._read[log] += len(line)
                    yield line.decode(errors="replace").removesuffix("\n")

    def _logs(self) -> list[_Log]:
        for path in paths.entries(self._folder):
            if path.name not in self._known and (name := _NAME.fullmatch(path.name)):
                with path.open("rb") as file:
                    if rank := _RANK.search(file.read(_HEAD_BYTES)):
                        self._known[path.name] = _Log(
                            int(name[1]), int(name[2]), int(rank[1]), path
                        )
        return sorted(self._known.values(), key=lambda log: log[:3])
