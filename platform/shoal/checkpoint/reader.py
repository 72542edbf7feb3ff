"""The model in a run's checkpoint, read slice by slice with no device and no mesh."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from shoal.checkpoint import commits
from shoal.errors import JobError, RunFailed
from shoal.rundir import lease
from shoal.rundir.directory import RunDirectory
from shoal.storage.paths import AnyPath, kvstore
from shoal.tracking.events import Launched
from shoal.tracking.history import History
from shoal.tracking.journal import read_journal

_CACHE_BYTES = 32 << 20  # a small array is one chunk, which each of its layers would read again


class StoredArray:
    def __init__(self, store: Any) -> None:
        self._store = store
        self.shape: tuple[int, ...] = tuple(store.shape)

    def read(self, index: Any = ...) -> np.ndarray:
        return self._store[index].read().result()


@dataclass(frozen=True)
class StoredRun:
    about: str  # how the user named it
    directory: RunDirectory
    history: History
    launch: Launched
    named_step: str | None

    @classmethod
    def at(cls, key: str, place: AnyPath) -> "StoredRun | None":
        """If `place` is a run directory, or one's `checkpoints/<step>`."""
        about, directory, step = f"{key} = {str(place)!r}", RunDirectory(place), None
        if place.parent.name == "checkpoints" and not directory.exists():
            directory, step = RunDirectory(place.parent.parent), place.name
        if not directory.exists():
            return None
        directory.check_format()
        if not (history := History(read_journal(directory.journal))).launch:
            raise JobError(f"{about}: that run has no checkpoint yet; wait for one")
        return cls(about, directory, history, history.launch, step)

    def model(self, find_damage: Callable[[AnyPath], str | None] = commits.screen) -> "StoredModel":
        """Of the named step, else of the newest sound one."""
        about, checkpoints = self.about, self.directory.checkpoints
        if not (kept := sorted({*commits.committed_steps(checkpoints), *self.history.checkpoints})):
            raise JobError(f"{about}: that run has no checkpoint yet; wait for one")
        if not (steps := [step for step in kept if self.named_step in (None, str(step))]):
            raise JobError(f"{about}: that run has kept only the steps {', '.join(map(str, kept))}")
        skipped: list[str] = []
        for step in reversed(steps):
            if not (damage := find_damage(folder := checkpoints / str(step))):
                return StoredModel(about, folder, step, skipped)
            skipped.append(f"skipping the damaged checkpoint {step} in {checkpoints}: {damage}")
        raise RunFailed("\n".join([f"{about}: no sound checkpoint is left:", *skipped]))

    def check_is_settled(self) -> None:
        """A live run's newest checkpoint would not be the same one for every host."""
        leases = self.directory.lease
        if not self.named_step and lease.is_held(leases, lease.latest_number(leases)):
            raise JobError(
                f"{self.about} is still running; wait for it, or name a checkpoints/<step> of it "
                "that stays, such as a stage's last"
            )


@dataclass(frozen=True)
class StoredModel:
    about: str
    folder: AnyPath
    step: int
    skipped: list[str]  # a notice for each newer checkpoint that is damaged

    def arrays(self, part: Literal["model", "carry"] = "model") -> dict[str, StoredArray]:
        """By dotted path. Orbax restores whole arrays only, so this opens its TensorStore."""
        import tensorstore

        metadata = json.loads((self.folder / part / "_METADATA").read_bytes())
        context = tensorstore.Context({"cache_pool": {"total_bytes_limit": _CACHE_BYTES}})
        base = kvstore(self.folder / part)
        arrays = {}
        for entry in metadata["tree_metadata"].values():
            if entry["value_metadata"]["skip_deserialize"]:  # an empty dictionary
                continue
            path = ".".join(part["key"] for part in entry["key_metadata"])
            spec = {
                "driver": "zarr3" if metadata["use_zarr3"] else "zarr",
                "kvstore": {"driver": "ocdbt", "base": base, "path": path},
                "recheck_cached_data": False,
                "fill_missing_data_reads": False,
            }
            arrays[path] = StoredArray(tensorstore.open(spec, read=True, context=context).result())
        return arrays

    def verify(self, share: int, shares: int) -> None:
        if damage := commits.find_damage(self.folder, share, shares):
            raise RunFailed(
                f"{self.about}: its checkpoint {self.step} is damaged ({damage}); "
                f"name another folder in {self.folder.parent}"
            )
