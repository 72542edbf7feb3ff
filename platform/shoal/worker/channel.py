"""The worker's reports to its host: one JSON object a line."""

import itertools
import json
import re
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TextIO

from shoal import user_code
from shoal.errors import RunFailed, ShoalError
from shoal.storage.outages import is_storage_failure
from shoal.tracking import codec
from shoal.worker.protocol import MemoryKind, Phase, Progress, Raised, Report


class Channel:
    def __init__(self, pipe: TextIO | Callable[[Report], None]) -> None:
        """Takes the pipe to the host, or a function that handles each report in this process."""
        self._pipe = pipe
        self._lock = threading.Lock()
        self._phase: Phase = "start"
        self._marks = itertools.count(1)

    def send(self, report: Report) -> None:
        with self._lock:
            if callable(self._pipe):
                self._pipe(report)
            else:
                self._pipe.write(json.dumps(codec.to_json(report)) + "\n")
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
            if mistake := _mistake_in(error):
                self.send(Raised(mistake, permanent=True, is_users=True))
                return
            plain = f"{type(error).__name__}{during}: {error}"
            text = str(error) if ours else user_code.describe(error) or plain
            exhausted = exhausted_memory(error)
            notes = getattr(error, "__notes__", [])[-1:] if exhausted else []
            self.send(Raised("\n".join([text[:1000], *notes]), ours or bool(exhausted), exhausted))


def _mistake_in(error: BaseException) -> str | None:
    if isinstance(error, RunFailed) and error.__cause__:  # from tracing
        return user_code.describe(error.__cause__)
    is_mistake = user_code.is_mistake(error) and not isinstance(error, ShoalError)
    is_runtimes = re.match(r"[A-Z_]{5,}: ", str(error))  # XLA's status, as when a peer is lost
    return user_code.describe(error) if is_mistake and not is_runtimes else None


def exhausted_memory(error: BaseException) -> MemoryKind | None:
    said = str(error).lower()
    if isinstance(error, MemoryError):
        return "host"
    if "shared memory size limit" in said:  # a GPU kernel's, which no memory mode changes
        return None
    if "resource_exhausted" in said and re.search(r"memory|hbm|allocat", said):
        return "host" if re.search(r"host memory|pinned", said[:300]) else "device"
    return None
