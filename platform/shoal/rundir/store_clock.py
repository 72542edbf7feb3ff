"""Tells a file's age by the clock that stamped it, since this machine's may be minutes off."""

import os
import tempfile
import time
import uuid
from pathlib import Path

from shoal.storage.paths import AnyPath

_TRUSTED_S = 60.0
_readings: dict[AnyPath, tuple[float, float]] = {}  # the store's time, and the monotonic time then


def now(folder: AnyPath) -> float | None:
    """Returns the time that a file written to the folder would get, or None if none can be."""
    if folder not in _readings or time.monotonic() - _readings[folder][1] > _TRUSTED_S:
        try:
            _readings[folder] = _stamp(folder), time.monotonic()
        except OSError:
            return None
    stamp, read_at = _readings[folder]
    return stamp + time.monotonic() - read_at


def _stamp(folder: AnyPath) -> float:
    """The probe is empty, so that a full disk has room for it."""
    if isinstance(folder, Path):
        with tempfile.TemporaryFile(dir=folder) as file:
            return os.fstat(file.fileno()).st_mtime
    (probe := folder / f"clock-{uuid.uuid4().hex}").write_bytes(b"")
    try:
        return probe.stat().st_mtime
    finally:
        probe.unlink(missing_ok=True)
