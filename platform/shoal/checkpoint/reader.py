"""The model in a run's checkpoint, read slice by slice with no device and no mesh."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NoReturn

import numpy as np

from shoal.checkpoint import chunks, commits, frozen
from shoal.checkpoint.orbax_layout import open_arrays
from shoal.errors import JobError, RunFailed
from shoal.rundir import lease
from shoal.rundir.directory import RunDirectory
from shoal.storage.paths import AnyPath
from shoal.tracking.events import Launched
from shoal.tracking.history import History, load_history


class StoredArray:
    def __init__(self, store: Any, on_damage: Callable[[str], NoReturn]) -> None:
        self._store, self._on_damage = store, on_damage
        self.shape: tuple[int, ...] = tuple(store.shape)

    def read(self, index: Any = ...) -> np.ndarray:
        try:
            return self._store[index].read().result()
        except ValueError as error:
            if damage := chunks.damage_behind(error):
                self._on_damage(damage)
            raise


@dataclass(frozen=True)
class StoredRun:
    about: str  # how the user named it
    directory: RunDirectory
    history: History
    launch: Launched
    named_step: str | None

    @classmethod
    def at(cls, key: str, path: AnyPath) -> "StoredRun | None":
        """Returns the run if `path` is a run directory, or one's `checkpoints/<step>`."""
        about, directory, step = f"{key} = {str(path)!r}", RunDirectory(path), None
        if path.parent.name == "checkpoints" and not directory.exists():
            directory, step = RunDirectory(path.parent.parent), path.name
        if not directory.exists():
            return None
        directory.check_format()
        if not (history := load_history(directory.journal)).launch:
            raise JobError(f"{about}: that run has no checkpoint yet; wait for one")
        return cls(about, directory, history, history.launch, step)

    def model(self, find_damage: Callable[[AnyPath], str | None] = commits.screen) -> "StoredModel":
        """Returns the model of the named step, or else of the newest undamaged checkpoint."""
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
        """Returns the arrays of one part of the state, by dotted path."""
        stores = open_arrays(self.folder / part)
        for shared in frozen.parts_of(self.folder) if part == "model" else []:
            stores |= open_arrays(frozen.parts_folder(self.folder.parent) / shared.name / part)
        return {path: StoredArray(stores[path], self._refuse) for path in sorted(stores)}

    def verify(self, share: int, shares: int) -> None:
        """Checks a share of what `StoredArray.read` does not check by itself."""
        if damage := commits.find_file_damage(self.folder, share, shares):
            self._refuse(damage)

    def _refuse(self, damage: str) -> NoReturn:
        raise RunFailed(
            f"{self.about}: its checkpoint {self.step} is damaged ({damage}); "
            f"name another folder in {self.folder.parent}"
        )
