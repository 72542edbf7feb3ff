"""Reads the workers' logs of a run, and what is added to them."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from shoal.rundir.directory import RunDirectory
from shoal.storage import paths
from shoal.storage.paths import AnyPath

_NAME = re.compile(r"launch-(\d+)-.*-worker-(\d+)\.log")
_RANK = re.compile(rb"^Rank (\d+) on ", re.M)  # a worker prints it as it starts
_HEAD_BYTES, _UNKNOWN = 1 << 16, -1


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

    def new_lines(self, is_live: bool = False) -> Iterator[str]:
        """Yields what is new, oldest log first, with a heading wherever the log changes."""
        for log in (log for log in self._logs(is_live) if self._rank in (None, log.rank)):
            with log.file.open("rb") as file:
                file.seek(self._read.setdefault(log, 0))
                for line in file:
                    if is_live and not line.endswith(b"\n"):
                        break
                    if log != self._shown:
                        self._shown = log
                        rank = "unknown" if log.rank == _UNKNOWN else log.rank
                        yield f"==> rank {rank} ({log.file.name}) <=="
                    self._read[log] += len(line)
                    yield line.decode(errors="replace").removesuffix("\n")

    def _logs(self, is_live: bool = False) -> list[_Log]:
        """A worker that died before it said its rank is listed once the run has ended."""
        unranked = []
        for path in paths.entries(self._folder):
            if path.name not in self._known and (name := _NAME.fullmatch(path.name)):
                with path.open("rb") as file:
                    rank = _RANK.search(file.read(_HEAD_BYTES))
                log = _Log(int(name[1]), int(name[2]), int(rank[1]) if rank else _UNKNOWN, path)
                if rank:
                    self._known[path.name] = log
                elif not is_live:
                    unranked.append(log)
        return sorted([*self._known.values(), *unranked], key=lambda log: log[:3])
