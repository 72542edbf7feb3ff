"""The worker's reports to its host: one JSON object a line."""

import json
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TextIO

from shoal import tagged
from shoal.errors import ShoalError
from shoal.messages import Phase, Progress, Raised, Report


class Channel:
    def __init__(self, pipe: TextIO) -> None:
        self._pipe = pipe
        self._lock = threading.Lock()
        self._progress = Progress("start", 0)

    def send(self, report: Report) -> None:
        line = json.dumps(tagged.to_json(report)) + "\n"
        with self._lock:
            self._pipe.write(line)
            self._pipe.flush()

    def enter(self, phase: Phase, step: int) -> None:
        self._progress = Progress(phase, step)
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
            self.send(Raised(text[:1000], permanent=ours or _is_out_of_memory(error)))


def _is_out_of_memory(error: BaseException) -> bool:
    exhausted = "RESOURCE_EXHAUSTED" in str(error) and "memory" in str(error).lower()
    return exhausted or isinstance(error, MemoryError)
