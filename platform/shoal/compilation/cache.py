"""Stores of serialized executables: one for each machine, and one that a launch's hosts share.

Loading an executable unpickles it and then runs its machine code. So every entry carries an HMAC of
its key and content, and one that is damaged, renamed or written without the secret is a miss.
"""

import hashlib
import hmac
import math
import os
import secrets
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Self

from shoal.errors import JobError
from shoal.storage.paths import AnyPath, machine_cache

FORMAT = 1
LIMIT_VARIABLE = "SHOAL_COMPILATION_CACHE_GIB"
_DEFAULT_GIB = 4
_SECRET_BYTES = _MAC_BYTES = 32


class SignedStore:
    def __init__(self, folder: AnyPath, secret: bytes) -> None:
        self._folder, self._secret = folder, secret

    def path(self, key: str) -> AnyPath:
        return self._folder / self._mac(key, b"").hex()[:40]

    def read(self, key: str) -> bytes | None:
        try:
            stored = self.path(key).read_bytes()
        except OSError:
            return None
        mac, content = stored[:_MAC_BYTES], stored[_MAC_BYTES:]
        return content if content and hmac.compare_digest(mac, self._mac(key, content)) else None

    def write(self, key: str, content: bytes) -> None:
        """A reader that comes half-way through sees a miss, so this needs no lock or rename."""
        self._folder.mkdir(parents=True, exist_ok=True)
        self.path(key).write_bytes(self._mac(key, content) + content)

    def _mac(self, key: str, content: bytes) -> bytes:
        signed = hashlib.sha256(f"{FORMAT} {key}".encode()).digest() + content
        return hmac.digest(self._secret, signed, "sha256")


class CompilationCache:
    """This machine's executables by `Program.cache_key`. It drops the least recently used."""

    def __init__(self, folder: Path, limit_bytes: int) -> None:
        self._entries, self._limit_bytes = folder / "entries", limit_bytes
        self._secret_file = folder / f"secret-{os.getuid()}"

    @classmethod
    def of_this_machine(cls) -> Self:
        return cls(machine_cache() / "compilation", limit_bytes())

    def read(self, key: str) -> bytes | None:
        if not (self._limit_bytes and (secret := self._read_secret())):
            return None
        store = SignedStore(self._entries, secret)
        if content := store.read(key):
            with suppress(OSError):
                os.utime(str(store.path(key)))
        return content

    def write(self, key: str, content: bytes) -> None:
        if self._limit_bytes and not self.read(key):
            if fits := _MAC_BYTES + len(content) <= self._limit_bytes:
                secret = self._read_secret() or self._make_secret()
                SignedStore(self._entries, secret).write(key, content)
            if fits or self._entries.exists():
                self._evict()

    def _evict(self) -> None:
        found = []
        for entry in self._entries.iterdir():
            with suppress(FileNotFoundError):  # another process evicts too
                found.append((entry.stat(), entry))
        room = self._limit_bytes
        for stat, entry in sorted(found, key=lambda pair: -pair[0].st_mtime_ns):
            if (room := room - stat.st_size) < 0:
                with suppress(OSError):
                    entry.unlink()

    def _read_secret(self) -> bytes | None:
        """A secret counts only if no other user can have read or written it."""
        with suppress(OSError), self._secret_file.open("rb") as file:
            stat, secret = os.fstat(file.fileno()), file.read(_SECRET_BYTES + 1)
            is_private = stat.st_uid == os.getuid() and not stat.st_mode & 0o077
            return secret if is_private and len(secret) == _SECRET_BYTES else None
        return None

    def _make_secret(self) -> bytes:
        """Two processes may both make one. The last wins, and the other loses one entry."""
        self._secret_file.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=self._secret_file.parent, delete=False) as file:
            file.write(secret := secrets.token_bytes(_SECRET_BYTES))
        Path(file.name).replace(self._secret_file)
        return secret


def limit_bytes() -> int:
    given = os.environ.get(LIMIT_VARIABLE) or str(_DEFAULT_GIB)
    with suppress(ValueError):
        if 0 <= (limit := float(given) * 2**30) < math.inf:
            return int(limit)
    raise JobError(
        f"{LIMIT_VARIABLE} = {given!r}: should be a number of GiB, or 0 to cache nothing"
    )
