"""The worker's reports to its host: one JSON object a line."""

import json
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO

from shoal import tagged
from shoal.errors import ShoalError
from shoal.messages import Phase, Progress, Raised, Report


class Channel:
    def __init__(self, pipe: TextIO) -> None:
        self._pipe = pipe
        self._lock = threading.Lock()

    def send(self, report: Report) -> None:
        line = json.dumps(tagged.to_json(report)) + "\n"
        with self._lock:
            self._pipe.write(line)
            self._pipe.flush()

    def enter(self, phase: Phase, step: int) -> None:
        self.send(Progress(phase, step))

    @contextmanager
    def reporting_errors(self) -> Iterator[None]:
        """The traceback goes to the log, and the error's first lines to the coordinator."""
        try:
            yield
        except Exception as error:
            traceback.print_exc()
            ours = isinstance(error, ShoalError)
            text = str(error) if ours else f"{type(error).__name__}: {error}"
            self.send(Raised(text[:1000], permanent=ours or _is_out_of_memory(error)))


def _is_out_of_memory(error: Exception) -> bool:
    return "RESOURCE_EXHAUSTED" in str(error) and "memory" in str(error).lower()
