"""Finds what failed saves left behind, which would otherwise keep a full disk full."""

from shoal.checkpoint import commits, frozen
from shoal.checkpoint.orbax_layout import TEMPORARY, count_hosts
from shoal.storage import paths
from shoal.storage.paths import AnyPath


def find(checkpoints: AnyPath) -> list[AnyPath]:
    """Returns the folders that no commit needs or ever will. No save may be under way.

    A save that every host finished stays, since the coordinator may be about to commit it.
    """
    unfinished: list[AnyPath] = []
    finished: list[AnyPath] = []
    for folder in paths.entries(checkpoints):
        step, temporary, _ = folder.name.partition(TEMPORARY)
        if step.isdecimal():
            (finished if not temporary and _is_finished(folder) else unfinished).append(folder)
    return unfinished + _unreferenced_parts(checkpoints, finished)


def _is_finished(folder: AnyPath) -> bool:
    if commits.is_marked(folder):
        return True
    return all(commits.has_checksums(folder, host) for host in range(count_hosts(folder) or 1))


def _unreferenced_parts(checkpoints: AnyPath, finished: list[AnyPath]) -> list[AnyPath]:
    parts = {part.name: part for part in frozen.stored_parts(checkpoints)}
    for folder in finished:
        if not parts:
            break
        try:
            read = commits.frozen_parts if commits.is_marked(folder) else frozen.parts_of
            for part in read(folder):
                parts.pop(part.name, None)
        except ValueError:  # in doubt, a finished part stays
            return [part for name, part in parts.items() if TEMPORARY in name]
    return list(parts.values())
