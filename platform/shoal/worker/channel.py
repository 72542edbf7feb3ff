"""The worker's reports to its host: one JSON object a line."""

import itertools
import json
import re
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TextIO

from shoal.errors import ShoalError
from shoal.storage.outages import is_storage_failure
from shoal.tracking import codec
from shoal.worker.protocol import MemoryKind, Phase, Progress, Raised, Report


class Channel:
    def __init__(self, pipe: TextIO) -> None:
        self._pipe = pipe
        self._lock = threading.Lock()
        self._phase: Phase = "start"
        self._marks = itertools.count(1)

    def send(self, report: Report) -> None:
        line = json.dumps(codec.to_json(report)) + "\n"
        with self._lock:
            self._pipe.write(line)
            self._pipe.flush()

    def enter(self, phase: Phase) -> None:
        self._phase = phase
        self.mark()

    def mark(self) -> None:
        """Call before waiting for peers, so that the watchdog blames the rank that is not there."""
        self.send(Progress(self._phase, next(self._marks)))

    @contextmanager
    def reporting_errors(self, during: str = "") -> Iterator[None]:
        """The traceback goes to the log, and the error's first lines to the coordinator."""
        try:
            yield
        except (Exception, SystemExit) as error:
            with suppress(OSError):  # the error may be that the disk is full
                traceback.print_exc()
            if is_storage_failure(error):
                self.send(
                    Raised(f"the storage failed{during}: {error}"[:1000], False, storage=True)
                )
                return
            ours = isinstance(error, ShoalError)
            text = str(error) if ours else f"{type(error).__name__}{during}: {error}"
            exhausted = exhausted_memory(error)
            notes = getattr(error, "__notes__", [])[-1:] if exhausted else []
            self.send(Raised("\n".join([text[:1000], *notes]), ours or bool(exhausted), exhausted))


def exhausted_memory(error: BaseException) -> MemoryKind | None:
    said = str(error).lower()
    if isinstance(error, MemoryError):
        return "host"
    if "shared memory size limit" in said:  # a GPU kernel's, which no memory mode changes
        return None
    if "resource_exhausted" in said and re.search(r"memory|hbm|allocat", said):
        return "host" if re.search(r"host memory|pinned", said[:300]) else "device"
    return None
