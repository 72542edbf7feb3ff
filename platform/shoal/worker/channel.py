"""The worker's reports to its host: one JSON object a line."""

import json
import re
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TextIO

from shoal.errors import ShoalError
from shoal.tracking import codec
from shoal.worker.protocol import MemoryKind, Phase, Progress, Raised, Report


class Channel:
    def __init__(self, pipe: TextIO) -> None:
        self._pipe = pipe
        self._lock = threading.Lock()
        self._progress = Progress("start")

    def send(self, report: Report) -> None:
        line = json.dumps(codec.to_json(report)) + "\n"
        with self._lock:
            self._pipe.write(line)
            self._pipe.flush()

    def enter(self, phase: Phase) -> None:
        self._progress = Progress(phase)
        self.mark()

    def mark(self) -> None:
        """Call before waiting for peers, so that the watchdog blames the rank that is not there."""
        self.send(self._progress)

    @contextmanager
    def reporting_errors(self, during: str = "") -> Iterator[None]:
        """The traceback goes to the log, and the error's first lines to the coordinator."""
        try:
            yield
        except (Exception, SystemExit) as error:
            with suppress(OSError):  # the error may be that the disk is full
                traceback.print_exc()
            ours = isinstance(error, ShoalError)
            text = str(error) if ours else f"{type(error).__name__}{during}: {error}"
            exhausted = exhausted_memory(error)
            notes = getattr(error, "__notes__", [])[-1:] if exhausted else []
            self.send(Raised("\n".join([text[:1000], *notes]), ours or bool(exhausted), exhausted))


def exhausted_memory(error: BaseException) -> MemoryKind | None:
    said = str(error).lower()
    if isinstance(error, MemoryError):
        return "host"
    if "resource_exhausted" in said and re.search(r"memory|hbm|allocat", said):
        return "host" if re.search(r"host memory|pinned", said[:300]) else "device"
    return None
