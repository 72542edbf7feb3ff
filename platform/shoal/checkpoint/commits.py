"""What makes a checkpoint count: checksums from each host, then the coordinator's marker.

Orbax restores flipped bits as wrong values, and offers truncated steps as its latest.
"""

import errno
import os
import re
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path

from shoal.storage import json_files, paths
from shoal.storage.paths import AnyPath

FORMAT = 1
_MARKER = "shoal-commit.json"
_SCREEN_BYTES = 1 << 30


def record_checksums(folder: AnyPath, host: int) -> None:
    """Checksums the files that Orbax wrote on this host; host 0 also takes the shared ones."""
    sums = {}
    for name, path in paths.files_under(folder).items():
        writer = re.search(r"process_(\d+)", name)
        if (int(writer[1]) if writer else 0) == host and "shoal-" not in name:
            sums[name] = [path.stat().st_size, _checksum(path, flush=True)]
    json_files.write(_manifest(folder, host), sums)


def commit(checkpoints: AnyPath, step: int, hosts: int) -> None:
    folder = checkpoints / str(step)
    manifests = [_checksum(_manifest(folder, host)) for host in range(hosts)]
    json_files.write(folder / _MARKER, {"format": FORMAT, "step": step, "manifests": manifests})


def committed_steps(checkpoints: AnyPath) -> list[int]:
    folders = (path for path in paths.entries(checkpoints) if path.name.isdecimal())
    return sorted(int(folder.name) for folder in folders if (folder / _MARKER).exists())


def withdraw(checkpoints: AnyPath, kept: Collection[int]) -> list[AnyPath]:
    """Unmarks every other checkpoint. Returns the older folders; a save may be filling others."""
    unwanted = []
    for folder in paths.entries(checkpoints):
        number = re.fullmatch(r"(\d+)(\.orbax-checkpoint-tmp.*)?", folder.name)
        if number and (step := int(number[1])) not in kept:
            unmark(folder)
            unwanted += [folder] if step < max(kept) else []
    return unwanted


def unmark(folder: AnyPath) -> None:
    (folder / _MARKER).unlink(missing_ok=True)


def delete(folders: list[AnyPath]) -> None:
    for folder in folders:
        paths.remove_tree(folder)


def adopt(folder: AnyPath, checkpoints: AnyPath) -> None:
    """Makes another run's checkpoint one of these, by hard links where the storage has them."""
    target = checkpoints / folder.name
    paths.remove_tree(target)
    paths.copy_tree(folder, target, exclude=[_MARKER], link=True)
    json_files.write(target / _MARKER, json_files.read(folder / _MARKER))
    delete(withdraw(checkpoints, [int(folder.name)]))


def screen(folder: AnyPath) -> str | None:
    """Checks a checkpoint quickly, before any host is reserved. The hosts check all of it."""
    return find_damage(folder, limit=_SCREEN_BYTES)


def find_damage(
    folder: AnyPath, share: int = 0, shares: int = 1, limit: float = float("inf")
) -> str | None:
    """Checks one of `shares` parts of a checkpoint. Past `limit` bytes it checks only sizes."""
    try:
        for path, size, checksum in _listed_files(folder, share, shares):
            limit -= size
            if path.stat().st_size != size or (limit >= 0 and _checksum(path) != checksum):
                return f"{_below(folder, path)} is not as it was written"
    except FileNotFoundError as error:
        return f"{_below(folder, error.filename)} is missing"
    except ValueError as error:
        return str(error)
    except OSError as error:
        if error.errno not in (errno.EIO, errno.EISDIR, errno.ENOTDIR):
            raise  # the storage is at fault, perhaps not for long, and an older step would not help
        return f"it cannot be read: {error}"
    return None


def _listed_files(folder: AnyPath, share: int, shares: int) -> Iterator[tuple[AnyPath, int, int]]:
    match json_files.read(folder / _MARKER):
        case {"format": version, "step": step, "manifests": list(manifests)} if (
            version == FORMAT and str(step) == folder.name
        ):
            for host in range(share, len(manifests), shares):
                manifest = _manifest(folder, host)
                if _checksum(manifest) != manifests[host]:
                    raise ValueError(f"{manifest.name} is not as it was written")
                for name, (size, checksum) in (json_files.read(manifest) or {}).items():
                    yield folder / name, size, checksum
        case _:
            raise ValueError(f"{_MARKER} is missing or unreadable")


def _below(folder: AnyPath, path: object) -> str:
    return str(path).removeprefix(f"{folder}/")


def _manifest(folder: AnyPath, host: int) -> AnyPath:
    return folder / f"shoal-checksums-{host}.json"


def _checksum(path: AnyPath, flush: bool = False) -> int:
    crc = 0
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            crc = zlib.crc32(block, crc)
        if flush and isinstance(path, Path):
            os.fsync(file.fileno())
    return crc
