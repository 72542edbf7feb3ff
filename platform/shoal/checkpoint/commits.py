"""What makes a checkpoint count: checksums from each host, then the coordinator's marker.

Orbax restores flipped bits as wrong values, and offers truncated steps as its latest.
"""

import errno
import os
import re
import zlib
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from shoal.checkpoint import frozen
from shoal.storage import json_files, paths
from shoal.storage.paths import AnyPath

_WHOLE, _WITH_FROZEN_PARTS = 1, 2  # the formats of a checkpoint
_MARKER = "shoal-commit.json"
_SCREEN_BYTES = 1 << 30
Listed = tuple[AnyPath, int, int]  # a file, its size and its checksum


def record_checksums(folder: AnyPath, host: int) -> int:
    """Checksums the files that Orbax wrote on this host; host 0 also takes the shared ones.

    Returns the checksum of that list.
    """
    sums = {}
    for name, path in paths.files_under(folder).items():
        writer = re.search(r"process_(\d+)", name)
        if (int(writer[1]) if writer else 0) == host and "shoal-" not in name:
            sums[name] = [path.stat().st_size, _checksum(path, flush=True)]
    json_files.write(_manifest(folder, host), sums)
    return _checksum(_manifest(folder, host))


def commit(checkpoints: AnyPath, step: int, manifests: Sequence[int]) -> None:
    """`manifests` has what `record_checksums` returned on each host."""
    folder = checkpoints / str(step)
    version = _WITH_FROZEN_PARTS if (folder / frozen.REFERENCES).exists() else _WHOLE
    json_files.write(folder / _MARKER, {"format": version, "step": step, "manifests": manifests})


def committed_steps(checkpoints: AnyPath) -> list[int]:
    folders = (path for path in paths.entries(checkpoints) if path.name.isdecimal())
    return sorted(int(folder.name) for folder in folders if is_marked(folder))


def is_marked(folder: AnyPath) -> bool:
    return (folder / _MARKER).exists()


def has_checksums(folder: AnyPath, host: int) -> bool:
    return json_files.read(_manifest(folder, host)) is not None


def withdraw(checkpoints: AnyPath, kept: Collection[int]) -> list[AnyPath]:
    """Unmarks every other checkpoint. Returns the older folders; a save may be filling others."""
    unwanted = []
    for folder in paths.entries(checkpoints):
        number = re.fullmatch(r"(\d+)(\.orbax-checkpoint-tmp.*)?", folder.name)
        if number and (step := int(number[1])) not in kept:
            unmark(folder)
            unwanted += [folder] if step < max(kept) else []
    return unwanted


def unused_parts(checkpoints: AnyPath, kept: Collection[int]) -> list[AnyPath]:
    """Returns the frozen parts that no kept checkpoint needs, and no save under way either."""
    unused = []
    for part, written_at in frozen.stored_parts(checkpoints).items():
        # A part serves consecutive saves, so for one in use the search ends at the first step.
        later = [checkpoints / str(step) for step in sorted(kept) if step >= written_at]
        needed = (other.name for folder in later for other in frozen_parts(folder))
        with suppress(ValueError):  # in doubt, the part stays
            if later and part.name not in needed:
                unused.append(part)
    return unused


def unmark(folder: AnyPath) -> None:
    (folder / _MARKER).unlink(missing_ok=True)


def delete(folders: list[AnyPath]) -> None:
    for folder in folders:
        paths.remove_tree(folder)


def adopt(folder: AnyPath, checkpoints: AnyPath) -> None:
    """Makes another run's checkpoint one of these, by hard links where the storage has them."""
    target = checkpoints / folder.name
    paths.remove_tree(target)
    for part in frozen.parts_of(folder):
        ours = frozen.parts_folder(checkpoints) / part.name
        paths.remove_tree(ours)
        paths.copy_tree(frozen.parts_folder(folder.parent) / part.name, ours, link=True)
    paths.copy_tree(folder, target, exclude=[_MARKER], link=True)
    json_files.write(target / _MARKER, json_files.read(folder / _MARKER))
    delete(withdraw(checkpoints, [int(folder.name)]))


def screen(folder: AnyPath) -> str | None:
    """Checks a checkpoint quickly, before any host is reserved. The hosts check all of it."""
    return find_damage(folder, limit=_SCREEN_BYTES)


def find_damage(
    folder: AnyPath, share: int = 0, shares: int = 1, limit: float = float("inf")
) -> str | None:
    """Checks one of `shares` shares of a checkpoint and of the frozen parts that it refers to.

    Past `limit` bytes of any one of those it checks only sizes.
    """
    try:
        manifests, parts = _marker(folder)[1], frozen_parts(folder)
    except (ValueError, OSError) as error:
        return _as_damage(error, folder)
    damage = _find_damage(folder, manifests, share, shares, limit)
    for part in parts:
        damage = damage or find_part_damage(folder.parent, part, share, shares, limit)
    return damage


def find_part_damage(
    checkpoints: AnyPath, part: frozen.FrozenPart, share: int, shares: int, limit: float
) -> str | None:
    folder = frozen.parts_folder(checkpoints) / part.name
    damage = _find_damage(folder, part.manifests, share, shares, limit)
    return damage and f"in {folder}, the frozen weights that checkpoints share, {damage}"


def _find_damage(
    folder: AnyPath, manifests: Sequence[int], share: int, shares: int, limit: float
) -> str | None:
    try:
        for host in range(share, len(manifests), shares):
            for path, size, checksum in _listed_files(folder, host, manifests[host]):
                limit -= size
                if path.stat().st_size != size or (limit >= 0 and _checksum(path) != checksum):
                    return f"{_below(folder, path)} is not as it was written"
    except (ValueError, OSError) as error:
        return _as_damage(error, folder)
    return None


def _as_damage(error: ValueError | OSError, folder: AnyPath) -> str:
    if isinstance(error, FileNotFoundError):
        return f"{_below(folder, error.filename)} is missing"
    if isinstance(error, ValueError):
        return str(error)
    if error.errno not in (errno.EISDIR, errno.ENOTDIR):
        raise error  # the storage is at fault, perhaps not for long; an older step would not help
    return f"it cannot be read: {error}"


def _marker(folder: AnyPath) -> tuple[int, list[int]]:
    """Returns a checkpoint's format, and the checksum of each host's list."""
    match json_files.read(folder / _MARKER):
        case {"format": version, "step": step, "manifests": list(manifests)} if (
            version in (_WHOLE, _WITH_FROZEN_PARTS) and str(step) == folder.name
        ):
            return version, manifests
    raise ValueError(f"{_MARKER} is missing or unreadable")


def frozen_parts(folder: AnyPath) -> list[frozen.FrozenPart]:
    """Returns the parts that a checkpoint refers to, or raises `ValueError` if it cannot tell."""
    version, manifests = _marker(folder)
    if version == _WHOLE:
        return []
    references = folder / frozen.REFERENCES
    with suppress(FileNotFoundError):
        listed = {path: checksum for path, _, checksum in _listed_files(folder, 0, manifests[0])}
        if listed.get(references) == _checksum(references):
            return frozen.parts_of(folder)
    raise ValueError(f"{frozen.REFERENCES} or its checksum is not as it was written")


def _listed_files(folder: AnyPath, host: int, expected: int) -> Iterator[Listed]:
    if _checksum(manifest := _manifest(folder, host)) != expected:
        raise ValueError(f"{manifest.name} is not as it was written")
    for name, (size, checksum) in (json_files.read(manifest) or {}).items():
        yield folder / name, size, checksum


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
