"""A host actor's snapshots, as Linux shows them from outside."""

import os
from contextlib import suppress
from pathlib import Path


def snapshot_buffers(process):
    """One open file for each buffer. A mapping holds a second descriptor of the same file."""
    found = {}
    with suppress(FileNotFoundError, ProcessLookupError):
        for file in Path(f"/proc/{process.pid}/fd").iterdir():
            with suppress(FileNotFoundError):
                if "shoal-snapshot" in str(file.readlink()):
                    found[file.stat().st_ino] = file
    return list(found.values())


def damage_snapshots(process):
    """Flips a bit of the first tile in each buffer."""
    for file in snapshot_buffers(process):
        with file.open("r+b", buffering=0) as opened:
            first = os.pread(opened.fileno(), 1, 0)[0]
            os.pwrite(opened.fileno(), bytes([first ^ 1]), 0)
