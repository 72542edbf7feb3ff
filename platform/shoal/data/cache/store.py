"""The folder of the token cache. docs/run-directory.md describes its format.

Each entry is named by a hash of all that it depends on, and appears whole or not at all. So any
number of tasks and runs may write at once: two that write the same name write the same bytes.
"""

import errno
import hashlib
import os
import shutil
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, ClassVar, TypeVar
from uuid import uuid4

from pydantic import BaseModel, ValidationError

from shoal.errors import JobError
from shoal.storage import paths
from shoal.storage.paths import AnyPath

FORMAT = 1
THREADS = 32  # for requests that mostly wait

Entry = TypeVar("Entry", bound=BaseModel)
Item = TypeVar("Item")
Result = TypeVar("Result")


class TokenCache:
    """Until `publish`, new entries go to a temporary folder: a refused job must change nothing."""

    _open: ClassVar[weakref.WeakValueDictionary[str | None, "TokenCache"]] = (
        weakref.WeakValueDictionary()
    )

    def __init__(self, location: str | None, published: bool = False) -> None:
        self.location, self._published = location, published
        self._root = paths.as_path(location) / f"v{FORMAT}" if location else None
        self._staged: set[str] = set()
        self._temporary: Path | None = None
        self._lock = threading.Lock()

    @classmethod
    def at(cls, location: str | None) -> "TokenCache":
        """Returns the same object to all users in a process, so that they share staged entries."""
        return cls._open.setdefault(location, cls(location))

    def __reduce__(self) -> tuple[Any, ...]:
        assert self._published, "other processes cannot see staged entries"
        return TokenCache, (self.location, True)

    def path(self, name: str) -> AnyPath:
        return self._staging / name if name in self._staged or not self._root else self._root / name

    def holds(self, name: str, size: int) -> bool:
        with suppress(OSError):
            return self.path(name).stat().st_size == size
        return False

    def get(self, name: str, kind: type[Entry]) -> Entry | None:
        """Returns None for an entry that is missing, damaged or out of reach."""
        with suppress(OSError, ValidationError):
            return kind.model_validate_json(self.path(name).read_bytes())
        return None

    def put(self, name: str, entry: BaseModel) -> None:
        with self.creating(name) as file:
            file.write(entry.model_dump_json(exclude_defaults=True).encode())

    def memoized(self, name: str, kind: type[Entry], compute: Callable[[], Entry]) -> Entry:
        if (entry := self.get(name, kind)) is None:
            self.put(name, entry := compute())
        return entry

    @contextmanager
    def creating(self, name: str) -> Iterator[IO[bytes]]:
        """Yields a file that gets the name once the block has ended without an error."""
        root = self._root if self._published and self._root else self._staging
        in_block = False
        try:
            with _atomically(root / name) as file:
                in_block = True
                yield file
                in_block = False
        except OSError as error:
            if in_block and error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise  # the block was reading something else
            raise JobError(
                f"cannot build the token cache in {root}: {error}; "
                "fix that, or set data.cache to another place"
            ) from None
        if root is not self._root:
            self._staged.add(name)

    def publish(self) -> None:
        """Moves the staged entries to the cache's own place, where later ones then go at once."""

        def move(name: str) -> None:
            with self.creating(name) as file, (self._staging / name).open("rb") as staged:
                shutil.copyfileobj(staged, file)
            self._staged.remove(name)
            (self._staging / name).unlink()

        if self._root:
            self._published = True
            in_threads(move, list(self._staged))

    def refresh(self) -> None:
        """Makes an NFS client forget that entries were missing, as opening their folder does."""
        for folder in paths.entries(self._root) if isinstance(self._root, Path) else ():
            with suppress(OSError):
                os.scandir(str(folder)).close()

    @property
    def _staging(self) -> Path:
        with self._lock:
            if not self._temporary:
                self._temporary = Path(tempfile.mkdtemp(prefix="shoal-tokens-"))
                weakref.finalize(self, shutil.rmtree, self._temporary, ignore_errors=True)
        return self._temporary


def key_of(*dependencies: object) -> str:
    return hashlib.sha256(repr(dependencies).encode()).hexdigest()[:32]


def in_threads(function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    with ThreadPoolExecutor(THREADS) as pool:
        return list(pool.map(function, items))


@contextmanager
def _atomically(target: AnyPath) -> Iterator[IO[bytes]]:
    if not isinstance(target, Path):
        with tempfile.NamedTemporaryFile(prefix="shoal-tokens-") as local:
            yield local
            local.flush()
            target.upload(Path(local.name))
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f"{uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
