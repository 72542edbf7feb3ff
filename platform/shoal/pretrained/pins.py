"""Keeps what a launch has read of each repository, so that the run never needs the original again.

Trainers ask `repository` or `local_path` for a name. Within `with Pins(...)`, the answers come from
the run's own copies, and what has no copy yet is recorded so that `store` can make one.
"""

import zlib
from collections.abc import Collection
from contextlib import suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Self

from pydantic import ValidationError

from shoal.errors import ShoalError
from shoal.pretrained.location import Folder, slug
from shoal.pretrained.repository import Copy, Pin, Repository
from shoal.rundir.directory import RunDirectory
from shoal.storage import json_files, paths, transfers

_COMPLETE = "shoal-fingerprint.json"  # written after the weights that it describes
_active: ContextVar["Pins | None"] = ContextVar("pins", default=None)


def repository(key: str, name: str) -> Repository:
    """`name` is an absolute path, a bucket's URL or a hub id, and `key` is the job's key for it."""
    return (_active.get() or Pins()).repository(key, name)


def local_path(key: str, name: str, patterns: Collection[str]) -> Path:
    """Returns a local folder with the files of `name` that match, or the file that `name` is."""
    return repository(key, name).fetch(patterns)


class Pins:
    def __init__(self, *runs: RunDirectory, recheck: bool = False) -> None:
        """Uses the copies of the first of `runs` that has any.

        With `recheck`, a copy is verified, and a folder is read again if it is still there, so
        that a change to it is noticed. A hub's commit cannot change.
        """
        self._runs, self._recheck = runs, recheck
        self._opened: dict[str, Repository] = {}
        self._notices: list[str] = []
        self._first_seen: list[str] = []

    def __enter__(self) -> Self:
        self._token = _active.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        _active.reset(self._token)

    def repository(self, key: str, name: str) -> Repository:
        for opened in self._opened.values():  # a model's folder comes back as its tokenizer's name
            if Path(name) in opened.served.values():
                return opened
        if name not in self._opened:
            self._opened[name] = self._open(key, name)
        return self._opened[name]

    def notices(self) -> list[str]:
        new = {name: self._opened[name] for name in self._first_seen}
        return self._notices + [
            f"{opened.about} is pinned to {opened.pin.name} for this run"
            for name, opened in new.items()
            if opened.pin.name != name
        ]

    def store(self, run: RunDirectory, with_weights: bool) -> None:
        """Copies what has been read into the run. Weights are needed until its first checkpoint."""
        for name, opened in self._opened.items():
            files, stored = opened.small_files(), _stored_copy(run, name)
            if not (stored and stored.pin == opened.pin and _is_intact(stored)):
                _store_files(run, name, opened.pin, files)
            if with_weights and opened.pin.shards and not opened.copied_weights:
                _store_weights(run, name, opened)

    def _open(self, key: str, name: str) -> Repository:
        copy = next(filter(None, (_stored_copy(run, name) for run in self._runs)), None)
        original = Repository(key, name)
        if not copy:
            self._first_seen.append(name)
            return original
        if self._recheck and not _is_intact(copy):
            self._notices.append(f"{copy.files.path} is damaged, so {copy.pin.name} is read again")
            original.pin.name = copy.pin.name
            return original
        if self._recheck and not original.is_on_hub:
            if _is_still_there(original, copy.pin):
                return original
            self._notices.append(f"{original.about} cannot be read, so the run uses its own copy")
        return Repository(key, name, copy)


def _stored_copy(run: RunDirectory, name: str) -> Copy | None:
    try:
        pin = Pin.model_validate(json_files.read(run.pins / f"{slug(name)}.json"))
    except ValidationError:
        return None
    return Copy(pin, Folder(run.pins / slug(name)), _stored_weights(run, name, pin))


def _stored_weights(run: RunDirectory, name: str, pin: Pin) -> Folder | None:
    folder = run.initial_weights / slug(name)
    is_complete = pin.shards and json_files.read(folder / _COMPLETE) == [pin.fingerprint]
    return Folder(folder) if is_complete else None


def _is_intact(copy: Copy) -> bool:
    with suppress(FileNotFoundError):
        files = copy.pin.checksums.items()
        return all(zlib.crc32(copy.files.file(name).read_bytes()) == crc for name, crc in files)
    return False


def _is_still_there(original: Repository, pin: Pin) -> bool:
    with suppress(ShoalError):
        if pin.fingerprint:
            original.fingerprint()
        original.fetch(pin.patterns)
        return original.small_files().keys() >= pin.checksums.keys()
    return False


def _store_files(run: RunDirectory, name: str, pin: Pin, files: dict[str, bytes]) -> None:
    folder = run.pins / slug(name)
    paths.remove_tree(folder)
    folder.mkdir(parents=True, exist_ok=True)
    for file, content in files.items():
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        (folder / file).write_bytes(content)
    json_files.write(run.pins / f"{slug(name)}.json", pin.model_dump(mode="json"))


def _store_weights(run: RunDirectory, name: str, opened: Repository) -> None:
    folder, files = run.initial_weights / slug(name), opened.weights_to_copy()
    paths.remove_tree(folder)
    if unlinked := {n: file for n, file in files.items() if not paths.hard_link(file, folder / n)}:
        if Path(name).is_absolute():  # hosts read a mounted folder faster than one could copy it
            return
        transfers.copy_files(f"Copying {name} to the run", unlinked, folder)
    json_files.write(folder / _COMPLETE, [opened.pin.fingerprint])
