"""A worker as its host sees it: a child process with a pipe each way."""

import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

import psutil

from shoal import tagged
from shoal.messages import Assignment, Exited, Report, Vitals

_decode = tagged.Decoder(Report)
# An idle worker's heartbeats stay well below these, per second.
_BUSY_CPU_S, _BUSY_BYTES = 0.05, 1 << 16


class WorkerProcess:
    """Starts as a spare. Make it on a thread that lives on: the worker dies with that thread."""

    def __init__(self, arguments: list[str], environment: Mapping[str, str], log: Path) -> None:
        reports, theirs = os.pipe()
        log.parent.mkdir(parents=True, exist_ok=True)
        with log.open("w") as output:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-m", "shoal.worker", str(theirs), *arguments],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                pass_fds=[theirs],
                env=environment,
                start_new_session=True,
            )
        os.close(theirs)
        self.pid, self.log = self._process.pid, log
        self._reports = os.fdopen(reports)
        self._assigned = False
        self._usage = (0.0, 0)

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def assign(self, assignment: Assignment, deliver: Callable[[Report], object]) -> None:
        def converse() -> None:
            assert self._process.stdin
            with suppress(BrokenPipeError, ValueError):  # it died, as the next lines will say
                self._process.stdin.write(assignment.model_dump_json().encode() + b"\n")
                self._process.stdin.flush()
            with self._reports:
                for line in self._reports:
                    if line.endswith("\n"):
                        deliver(_decode(json.loads(line)))

        self._assigned = True
        threading.Thread(target=converse, daemon=True).start()
        threading.Thread(target=lambda: deliver(Exited(self._process.wait())), daemon=True).start()

    def vitals(self, interval_s: float) -> Vitals:
        try:
            process = psutil.Process(self.pid)
            counters = process.io_counters() if sys.platform == "linux" else None
            moved = counters.read_chars + counters.write_chars if counters else 0
            before, self._usage = self._usage, (sum(process.cpu_times()[:2]), moved)
            suspended = process.status() == psutil.STATUS_STOPPED
        except (psutil.Error, OSError):
            return Vitals(busy=False, suspended=False)
        cpu_s, moved = self._usage[0] - before[0], self._usage[1] - before[1]
        busy = cpu_s > _BUSY_CPU_S * interval_s or moved > _BUSY_BYTES * interval_s
        return Vitals(busy, suspended)

    def interrupt(self) -> None:
        self._process.send_signal(signal.SIGTERM)

    def kill(self) -> None:
        if self.alive:
            with suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)  # with any process that the trainer started
        self._process.wait()
        assert self._process.stdin
        with suppress(BrokenPipeError):
            self._process.stdin.close()
        if not self._assigned:
            self._reports.close()
            with suppress(OSError):
                if not self.log.stat().st_size:
                    self.log.unlink()
