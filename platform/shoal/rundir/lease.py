"""One writer per run directory.

Each launch creates the next numbered lease file, which only one can do, and keeps rewriting it.
"""

import os
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import psutil

from shoal.errors import JobError, LeaseLost
from shoal.rundir import records

RENEW_S, EXPIRE_S = 2.0, 30.0


class Lease:
    def __init__(self, folder: Path, number: int) -> None:
        self.number = number
        self._folder = folder
        self._holder = {"machine": _machine(), "pid": os.getpid(), "born": _born(os.getpid())}
        self._released = threading.Event()
        self._renewer = threading.Thread(target=self._renew, daemon=True)

    def __enter__(self) -> Self:
        try:
            records.write(_path(self._folder, self.number), self._holder, exclusive=True)
        except FileExistsError:
            raise _refusal(self._folder, self.number) from None
        self._renewer.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._released.set()
        self._renewer.join()
        with suppress(OSError, LeaseLost):
            self.check()
            records.write(_path(self._folder, self.number), self._holder | {"released": True})

    def check(self) -> None:
        """Call before every write to the run directory."""
        holder = records.read(_path(self._folder, self.number))  # None while it is rewritten
        mine = _path(self._folder, self.number).exists() and holder in (None, self._holder)
        if not mine or _path(self._folder, self.number + 1).exists():
            raise LeaseLost(f"another coordinator took over {self._folder.parent}; this one ends")

    def _renew(self) -> None:
        while not self._released.wait(RENEW_S):
            with suppress(OSError, LeaseLost):
                self.check()
                records.write(_path(self._folder, self.number), self._holder)


def latest_number(folder: Path) -> int:
    return max((int(p.stem) for p in records.entries(folder) if p.stem.isdecimal()), default=0)


def is_held(folder: Path, number: int) -> bool:
    holder, renewed = records.read(_path(folder, number)) or {}, _renewed(folder, number)
    if holder.get("released") or time.time() - renewed > EXPIRE_S:
        return False
    return not _is_local(holder) or _born(holder["pid"]) == holder["born"]


def await_vacancy(folder: Path, is_leaving: Callable[[], bool] = lambda: False) -> int:
    """The number of the next lease. Refuses if the run has a live coordinator that is staying.

    Whether one on another machine lives shows only in time: its lease is renewed or it expires.
    """
    number = latest_number(folder)
    first_seen = _renewed(folder, number)
    while is_held(folder, number):
        holder = records.read(_path(folder, number)) or {}
        lives = _is_local(holder) or _renewed(folder, number) != first_seen
        if lives and not is_leaving() and is_held(folder, number):
            raise _refusal(folder, number)
        time.sleep(0.2)
    return number + 1


def _refusal(folder: Path, number: int) -> JobError:
    holder = records.read(_path(folder, number))
    who = f" (process {holder['pid']} on {holder['machine'][0]})" if holder else ""
    return JobError(
        f"run_dir = {str(folder.parent)!r} has a live coordinator{who}; "
        "end it with shoal stop, or choose another run_dir"
    )


def _path(folder: Path, number: int) -> Path:
    return folder / f"{number:06}.json"


def _renewed(folder: Path, number: int) -> float:
    try:
        return _path(folder, number).stat().st_mtime
    except FileNotFoundError:
        return 0.0


def _is_local(holder: dict[str, Any]) -> bool:
    return holder.get("machine") == _machine()


def _machine() -> list[str]:
    # Containers may share a host name without seeing each other's processes.
    namespace = Path("/proc/self/ns/pid")
    return [socket.gethostname(), str(namespace.readlink()) if namespace.is_symlink() else ""]


def _born(pid: int) -> float | None:
    """Tells a live process from an earlier one with its id, whatever the clock has done since."""
    try:
        process = psutil.Process(pid)
        if process.status() == psutil.STATUS_ZOMBIE:
            return None
        return round(process.create_time() - psutil.boot_time(), 2)
    except psutil.NoSuchProcess:
        return None
