"""The lease that allows one coordinator at a time to write to a run directory.

A launch creates the next numbered lease file exclusively, and renews it by rewriting it. The
number is a fencing token: a holder must stop writing once a higher one exists.
"""

import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from shoal.errors import JobError, LeaseLost
from shoal.storage import json_files, paths
from shoal.storage.paths import AnyPath

RENEW_S, EXPIRE_S = 2.0, 30.0
_GENERATION = "generation.json"


@dataclass(frozen=True)
class Lease:
    """One launch's right to write. Its hosts and workers carry a copy."""

    path: str  # the lease folder; a string, so that a lease can be sent as JSON
    number: int
    holder: dict[str, Any]

    @property
    def folder(self) -> AnyPath:
        return paths.as_path(self.path)

    def fence(self, generation: int) -> None:
        """Fences off earlier generations, whose workers may live on after being declared lost."""
        self.check()
        json_files.write(self.folder / _GENERATION, [self.number, generation])

    def check_generation(self, generation: int) -> None:
        """Raises `LeaseLost` if this generation of workers has been fenced off."""
        self.check()
        if json_files.read(self.folder / _GENERATION) not in (None, [self.number, generation]):
            raise LeaseLost("newer workers have taken over")

    def check(self) -> None:
        """Raises `LeaseLost` if another coordinator has taken over. Call it before every write."""
        path = _path(self.folder, self.number)
        # A file that does not parse is being renewed at this moment.
        mine = path.exists() and json_files.read(path) in (None, self.holder)
        if not mine or _path(self.folder, self.number + 1).exists():
            raise LeaseLost(f"another coordinator took over {self.folder.parent}; this one ends")


@contextmanager
def hold(folder: AnyPath, number: int) -> Iterator[Lease]:
    """Acquires the lease with this number, and renews it from a thread until the block ends."""
    holder = {"machine": _machine(), "pid": os.getpid(), "born": _start_time(os.getpid())}
    lease, released = Lease(str(folder), number, holder), threading.Event()
    try:
        json_files.write(_path(folder, number), holder, exclusive=True)
    except FileExistsError:
        raise _already_held(folder, number) from None

    def rewrite(content: dict[str, Any]) -> None:
        with suppress(OSError, LeaseLost):
            lease.check()
            json_files.overwrite(_path(folder, number), content)

    def renew() -> None:
        while not released.wait(RENEW_S):
            rewrite(holder)

    renewer = threading.Thread(target=renew, daemon=True)
    renewer.start()
    try:
        yield lease
    finally:
        released.set()
        renewer.join()
        rewrite(holder | {"released": True})


def latest_number(folder: AnyPath) -> int:
    return max((int(p.stem) for p in paths.entries(folder) if p.stem.isdecimal()), default=0)


def is_held(folder: AnyPath, number: int) -> bool:
    holder, renewed = json_files.read(_path(folder, number)) or {}, _renewed_at(folder, number)
    if holder.get("released") or time.time() - renewed > EXPIRE_S:
        return False
    return not _is_local(holder) or _start_time(holder["pid"]) == holder["born"]


def wait_until_free(folder: AnyPath, is_leaving: Callable[[], bool] = lambda: False) -> int:
    """Returns the next lease's number. Raises `JobError` if a live coordinator holds the current.

    For a holder on another machine, this waits to see whether its lease is renewed or expires.
    It also waits for a live holder while `is_leaving()` is true.
    """
    number = latest_number(folder)
    first_seen = _renewed_at(folder, number)
    while is_held(folder, number):
        holder = json_files.read(_path(folder, number)) or {}
        is_alive = _is_local(holder) or _renewed_at(folder, number) != first_seen
        if is_alive and not is_leaving() and is_held(folder, number):
            raise _already_held(folder, number)
        time.sleep(0.2)
    return number + 1


def _already_held(folder: AnyPath, number: int) -> JobError:
    holder = json_files.read(_path(folder, number))
    who = f" (process {holder['pid']} on {holder['machine'][0]})" if holder else ""
    return JobError(
        f"run_dir = {str(folder.parent)!r} has a live coordinator{who}; "
        "end it with shoal stop, or choose another run_dir"
    )


def _path(folder: AnyPath, number: int) -> AnyPath:
    return folder / f"{number:06}.json"


def _renewed_at(folder: AnyPath, number: int) -> float:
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


def _start_time(pid: int) -> float | None:
    """Returns a live process's start time since boot, which tells it from others with its id."""
    try:
        process = psutil.Process(pid)
        if process.status() == psutil.STATUS_ZOMBIE:
            return None
        return round(process.create_time() - psutil.boot_time(), 2)
    except psutil.NoSuchProcess:
        return None
