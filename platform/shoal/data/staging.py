"""Prepares sources before their run may write, for the checks and counts that need the tokens."""

import os
import shutil
import tempfile
import weakref
from functools import cached_property
from pathlib import Path

from shoal.data.corpus import Corpus
from shoal.data.prepare.source import FileSource
from shoal.data.types import HasCorpus, Source
from shoal.rundir.directory import RunDirectory


class Staging:
    """A temporary folder of prepared sources, which is deleted with this object."""

    def __init__(self, resumed: RunDirectory | None = None) -> None:
        self._resumed = resumed
        self._staged: dict[str, Path] = {}

    def corpus(self, source: Source) -> Corpus | None:
        """Returns the source's examples, if it can tell what they are."""
        if isinstance(source, FileSource):
            return source.open()
        return source.corpus(self.prepared(source)) if isinstance(source, HasCorpus) else None

    def prepared(self, source: Source) -> Path:
        """Returns a folder with the prepared source, preparing it unless the run has it."""
        name = source.fingerprint
        if self._resumed and self._resumed.has_data(name):
            self._resumed.download_data(name)
            return self._resumed.data / name
        if name not in self._staged:
            (folder := self.root / name).mkdir(exist_ok=True)
            source.prepare(folder, map)
            self._staged[name] = folder
        return self._staged[name]

    def hand_over(self, source: Source, folder: Path) -> bool:
        """Moves the source's files into `folder`. Returns false if it was never prepared here."""
        staged = self._staged.pop(source.fingerprint, None)
        for file in list(staged.iterdir()) if staged else ():
            with Path(shutil.move(file, folder / file.name)).open("rb") as moved:
                os.fsync(moved.fileno())
        return staged is not None

    @cached_property
    def root(self) -> Path:
        root = Path(tempfile.mkdtemp(prefix="shoal-data-"))
        weakref.finalize(self, shutil.rmtree, root, ignore_errors=True)
        return root
