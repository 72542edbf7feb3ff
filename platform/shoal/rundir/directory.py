"""What lives where in a run directory. docs/run-directory.md describes the format."""

import itertools
import os
import shutil
from pathlib import Path

from shoal.errors import JobError
from shoal.rundir import records

FORMAT = 1
_FOLDERS = ("checkpoints", "journal", "lease", "requests", "companions", "cache", "logs")


class RunDirectory:
    def __init__(self, root: str | os.PathLike[str]) -> None:
        self.root = Path(root).expanduser().absolute()
        self.checkpoints, self.journal, self.lease, self.requests, *rest = (
            self.root / name for name in _FOLDERS
        )
        self.companions, self.cache, self.logs = rest
        self.data = self.cache / "data"
        self.executables = self.cache / "executables"
        self.traces = self.logs / "traces"
        self._stamp = self.root / "shoal-run.json"

    def exists(self) -> bool:
        return os.path.exists(self._stamp)  # noqa: PTH110 (never raises)

    def check_format(self) -> None:
        stamp = records.read(self._stamp) if self.exists() else None
        if stamp and stamp["format"] > FORMAT:
            raise JobError(
                f"{self.root} has format {stamp['format']}, and this Shoal reads up to {FORMAT}; "
                "upgrade Shoal"
            )

    def check_usable(self) -> None:
        about = f"run_dir = {str(self.root)!r}"
        try:
            nearest = next(path for path in (self.root, *self.root.parents) if path.exists())
        except OSError as error:
            raise JobError(f"{about}: {error.strerror}; choose another") from None
        if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
            raise JobError(
                f"{about}: {nearest} is not a folder that can be written; choose another"
            )
        foreign = [name for name in _FOLDERS[:-1] if records.entries(self.root / name)]
        if foreign and not self.exists():
            raise JobError(
                f"{about}: it is not a Shoal run, and its {foreign[0]}/ would be overwritten; "
                "choose a new folder"
            )

    def create(self) -> None:
        if records.read(self._stamp) is None:
            records.write(self._stamp, {"format": FORMAT})

    def move_aside(self) -> Path:
        """Moves the run to a new sibling folder. Other files in this one stay."""
        names = (self.root.with_name(f"{self.root.name}.old-{n}") for n in itertools.count(1))
        aside = next(path for path in names if not path.exists())
        RunDirectory(aside).create()
        for name in _FOLDERS:
            if (self.root / name).exists():
                shutil.move(self.root / name, aside / name)
        self._stamp.unlink()
        return aside
