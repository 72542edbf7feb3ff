"""A host's view of its fork server, and of the workers that are forked from it."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TextIO

import psutil

from shoal.job.schema import Job
from shoal.tracking import codec
from shoal.worker.protocol import FORK_ANSWER, Assignment, Exited, Report, Vitals

_decode = codec.Decoder(Report)
# An idle worker's heartbeats stay well below these, per second.
_BUSY_CPU_S, _BUSY_BYTES = 0.05, 1 << 16


# XLA's CPU backend maps a step's temporaries anew each time. With small pages, faulting them in
# takes a quarter of the step.
_HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}


class ForkServer:
    """Create it on a long-lived thread, because the server and its worker die with that thread."""

    def __init__(self, import_root: str, environment: Mapping[str, str], log: Path) -> None:
        self._socket, theirs = socket.socketpair()
        self._log = log
        with theirs, open_log(log) as output:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-m", "shoal.worker", import_root],
                stdin=theirs.fileno(),
                stdout=output,
                stderr=output,
                env={**_HUGE_PAGES, **environment},
                start_new_session=True,
            )

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def warm_up(self, job: Job) -> None:
        with suppress(OSError):
            self._socket.sendall(job.model_dump_json().encode() + b"\n")
        if self.answer() is None:
            code = self._process.wait()
            raise RuntimeError(f"importing the trainer ended with code {code}; see {self._log}")

    def fork(self, *files: int) -> int:
        socket.send_fds(self._socket, [b"."], files)
        if (pid := self.answer()) is None:
            raise RuntimeError(f"the fork server died; see {self._log}")
        return pid

    def answer(self) -> int | None:
        """Returns the server's next message, or None if it has died."""
        with suppress(OSError):
            if data := self._socket.recv(FORK_ANSWER.size, socket.MSG_WAITALL):
                return FORK_ANSWER.unpack(data)[0]
        return None

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._socket.close()
        with suppress(OSError):
            if not self._log.stat().st_size:
                self._log.unlink()


class WorkerProcess:
    """A server runs one worker at a time. `deliver` gets its reports, on other threads."""

    def __init__(
        self,
        server: ForkServer,
        assignment: Assignment,
        log: Path,
        files: tuple[int, int],
        deliver: Callable[[Report], object],
    ) -> None:
        """`files` are the open log, and the worker's end of its link to the snapshots."""
        (their_input, input_pipe), (reports, their_reports) = os.pipe(), os.pipe()
        self.pid, self.log = server.fork(their_input, their_reports, *files), log
        os.close(their_input)
        os.close(their_reports)
        self._usage, self._oom_kills = (0.0, 0), _oom_kills()

        def relay_reports() -> None:
            # Its input stays open, since the end of that tells a worker that its host has died.
            with (
                suppress(BrokenPipeError),
                os.fdopen(reports) as lines,
                os.fdopen(input_pipe, "w") as to,
            ):
                print(assignment.model_dump_json(), file=to, flush=True)
                for line in lines:
                    if line.endswith("\n"):
                        deliver(_decode(json.loads(line)))

        def wait_for_exit() -> None:
            code = -signal.SIGKILL if (answer := server.answer()) is None else answer
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL)  # any process that the trainer started
            deliver(Exited(code, code == -signal.SIGKILL and _oom_kills() > self._oom_kills))

        self._relay = threading.Thread(target=relay_reports, daemon=True)
        self._relay.start()
        self._exit = threading.Thread(target=wait_for_exit, daemon=True)
        self._exit.start()

    def vitals(self, interval_s: float) -> Vitals:
        try:
            process = psutil.Process(self.pid)
            counters = process.io_counters() if sys.platform == "linux" else None
            moved = counters.read_chars + counters.write_chars if counters else 0
            before, self._usage = self._usage, (sum(process.cpu_times()[:2]), moved)
            status = process.status()
        except (psutil.Error, OSError):
            return Vitals(busy=False, suspended=False)
        if status == psutil.STATUS_SLEEPING:  # so alive, and the kills until now hit others
            self._oom_kills = _oom_kills()
        cpu_s, moved = self._usage[0] - before[0], self._usage[1] - before[1]
        busy = cpu_s > _BUSY_CPU_S * interval_s or moved > _BUSY_BYTES * interval_s
        return Vitals(busy or _waits_for_storage(self.pid), status == psutil.STATUS_STOPPED)

    def interrupt(self) -> None:
        self._signal(signal.SIGTERM)

    def kill(self, timeout_s: float) -> None:
        """Returns once its last reports are delivered, or after the timeout."""
        self._signal(signal.SIGKILL)
        self._relay.join(timeout_s)

    def await_exit(self) -> None:
        self._exit.join()

    def _signal(self, number: int) -> None:
        if self._exit.is_alive():
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)


def open_log(path: Path) -> TextIO:
    """A process starts without its log if the disk is full."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        return path.open("w")
    except OSError:
        return Path(os.devnull).open("w")


def _waits_for_storage(pid: int) -> bool:
    """A long fsync moves no counter. Linux shows such a thread in the state D."""
    with suppress(OSError):
        threads = Path(f"/proc/{pid}/task").iterdir()
        return any(b") D " in (thread / "stat").read_bytes() for thread in threads)
    return False


def _oom_kills() -> int:
    """Returns the count of Linux's OOM kills, which an exit code does not tell from others."""
    with suppress(OSError):
        if found := re.search(r"(?m)^oom_kill (\d+)", Path("/proc/vmstat").read_text()):
            return int(found[1])
    return 0
