"""The files that a path, a bucket's URL or a hub id names. Each question goes there only once."""

import glob
import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel

from shoal.checkpoint.reader import StoredRun
from shoal.checkpoint.safetensors import Tensor
from shoal.errors import JobError, MissingInput
from shoal.job.path_keys import is_url
from shoal.pretrained import shards
from shoal.pretrained.location import Folder, Location
from shoal.storage.bucket import SCHEMES
from shoal.storage.paths import AnyPath, File, as_path
from shoal.storage.text_io import read_json

_MAX_CONFIG_BYTES = 16 << 20
_CONFIG = "config.json"


class Pin(BaseModel):
    """What has been read of a repository. None stands for what nobody has asked about."""

    name: str  # a hub id has its commit here
    single_file: str | None = None  # set if the name is that of a file rather than a folder
    patterns: list[str] = []
    checksums: dict[str, int] = {}  # of the files that match the patterns
    config: dict[str, Any] | None = None
    shards: list[str] | None = None
    fingerprint: str | None = None
    has_tensor: dict[str, bool] = {}


class Copy(NamedTuple):
    """A run's own copy of a repository."""

    pin: Pin
    files: Folder
    weights: Folder | None


class Repository:
    """Answers from a run's copy if it can, and otherwise from the original."""

    def __init__(self, key: str, name: str, copy: Copy | None = None) -> None:
        self.about, self._key, self._copy = f"{key} = {name!r}", key, copy
        self.pin = copy.pin.model_copy(deep=True) if copy else Pin(name=name)
        self.copied_weights = copy.weights if copy else None
        self._guessed: set[str] = set()  # tensors taken for absent while none could be read
        self.served: dict[frozenset[str], Path] = {}  # what `fetch` returned, by its patterns

    def fetch(self, patterns: Collection[str]) -> Path:
        """Returns a local folder with the files that match, or the one file that the name means."""
        if (wanted := frozenset(patterns)) not in self.served:
            with self._reading():
                folder = self._small_files(wanted).fetch(self._with_single_file(wanted))
            self.served[wanted] = folder / (self.pin.single_file or "")
            self.pin.patterns = sorted(wanted.union(self.pin.patterns))
        return self.served[wanted]

    def config(self) -> dict[str, Any]:
        """Returns the content of `config.json`, or a Shoal run's model settings."""
        if self.pin.config is None:
            if self.run:
                self.pin.config = self.run.launch.model
            elif (file := self.fetch([_CONFIG]) / _CONFIG).is_file():
                self.pin.config = self._read_config(file)
            else:
                with self._reading():
                    location = Folder(file) if self.pin.single_file else self._original
                    raise shards.unreadable_layout(location, self.about, _CONFIG)
        return dict(self.pin.config)

    def _read_config(self, file: Path) -> dict[str, Any]:
        if file.stat().st_size > _MAX_CONFIG_BYTES:
            raise JobError(f"{self.about}: a {_CONFIG} has at most 16 MiB; check that file")
        try:
            return read_json(file)
        except RecursionError:
            raise JobError(f"{self.about}: its {_CONFIG} nests too deeply; check it") from None

    def fingerprint(self) -> str:
        """Identifies the weights. It omits a run's newest step, which changes as it trains."""
        if self.pin.fingerprint is None:
            if run := self.run:
                steps = filter(None, [f"run {run.launch.run_id}", run.named_step])
                self.pin.fingerprint = " step ".join(steps)
            else:
                self.tensors()  # so that a damaged file is named
                with self._reading():
                    self.pin.fingerprint = shards.fingerprint(self._weight_files)
        return self.pin.fingerprint

    def tensors(self, download: bool = False) -> dict[str, Tensor]:
        """Reads the safetensors' headers alone, unless `download` asks for the files first."""
        if download and not self.copied_weights:
            with self._reading():
                folder = self._original.fetch_files(self._shards)
            found = shards.tensors_in([folder / name for name in self._shards], self.about)
        else:
            found = self._headers
        if self._guessed & found.keys():
            raise MissingInput(f"{self.about}: it could not be read a moment ago; try again")
        return found

    def has_tensor(self, name: str) -> bool:
        """Weights that cannot be read have none; whoever needs them reports why."""
        if name not in self.pin.has_tensor:
            try:
                self.pin.has_tensor[name] = name in self._headers
            except (JobError, OSError):
                self.pin.has_tensor[name] = False
                self._guessed.add(name)
        return self.pin.has_tensor[name]

    @cached_property
    def run(self) -> StoredRun | None:
        """The Shoal run that the name means, if it means one."""
        name = self.pin.name
        if self.pin.shards or not (name.startswith(SCHEMES) or Path(name).is_absolute()):
            return None
        with self._reading():
            return StoredRun.at(self._key, as_path(name))

    @property
    def is_on_hub(self) -> bool:
        return not (is_url(self.pin.name) or Path(self.pin.name).is_absolute())

    def small_files(self) -> dict[str, bytes]:
        """Returns all that has been fetched, and notes its checksums in the pin."""
        patterns = self.pin.patterns
        folder = self.fetch(patterns).parent if self.pin.single_file else self.fetch(patterns)
        names = Folder(folder).matching(self._with_single_file(patterns))
        files = {name: (folder / name).read_bytes() for name in names}
        self.pin.checksums = {name: zlib.crc32(content) for name, content in files.items()}
        return files

    def weights_to_copy(self) -> dict[str, AnyPath]:
        """Returns the safetensors files on a disk or in a bucket, downloading those of the hub."""
        with self._reading():
            if isinstance(original := self._original, Folder):
                return {name: original.file(name) for name in self._shards}
            folder = original.fetch_files(self._shards)
        return {name: folder / name for name in self._shards}

    def _small_files(self, patterns: Collection[str]) -> Location:
        if self._copy and set(patterns) <= set(self._copy.pin.patterns):
            return self._copy.files
        return self._original

    def _with_single_file(self, patterns: Collection[str]) -> list[str]:
        return [*patterns, *[glob.escape(name) for name in [self.pin.single_file] if name]]

    @property
    def _shards(self) -> list[str]:
        if self.pin.shards is None:
            with self._reading():
                self.pin.shards = shards.names_in(self._original, self.about)
        return self.pin.shards

    @property
    def _weight_files(self) -> list[File]:
        location = self.copied_weights or self._original
        return [location.file(name) for name in self._shards]

    @cached_property
    def _headers(self) -> dict[str, Tensor]:
        return shards.tensors_in(self._weight_files, self.about)

    @cached_property
    def _original(self) -> Location:
        name = self.pin.name
        if self.is_on_hub:
            from shoal.pretrained.hub import Hub  # its client is slow to import

            hub = Hub(self.about, name)
            self.pin.name = f"{hub.repo_id}@{hub.commit}"
            return hub
        if is_url(name) and not name.startswith(SCHEMES):
            raise JobError(
                f"{self.about}: give a hub id as owner/name, a folder, "
                f"or a URL that starts with {' or '.join(SCHEMES)}"
            )
        if self.run:
            return Folder(self.run.directory.companions)
        with self._reading():
            if not (path := as_path(name)).exists():
                raise MissingInput(
                    f"{self.about}: no such file or folder; check the path, "
                    "or give a hub id as owner/name"
                )
            self.pin.single_file = None if path.is_dir() else path.name
        return Folder(path.parent if self.pin.single_file else path)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise MissingInput(
                f"{self.about}: {error}; check that it can be reached, with the credentials "
                "that it needs, and that this machine's disk has room"
            ) from None
