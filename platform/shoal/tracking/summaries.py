"""Summaries: what a reader has made of the journal up to some entry, so that it can go on there.

They only save time. One that is missing, damaged, of another format or of another journal is
passed over, and one that cannot be stored is done without.
"""

import gzip
import json
import os
import re
import zlib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, Protocol, TypeVar

from pydantic import TypeAdapter

from shoal.storage import paths
from shoal.storage.paths import AnyPath
from shoal.tracking import segments

FORMAT = 1  # raise it when a summarized class changes its fields, or what it makes of an event
EVERY = 5000  # entries


class Summary(Protocol):
    """A dataclass, whose fields are all of its state."""

    @property
    def latest_number(self) -> int: ...

    @property
    def latest_time(self) -> float: ...


S = TypeVar("S", bound=Summary)


@dataclass(frozen=True)
class Summaries(Generic[S]):
    journal: AnyPath
    name: str
    kind: type[S]

    def newest(self, at_most: float = float("inf")) -> S | None:
        """Returns the newest sound summary that goes no further than the entry `at_most`."""
        with suppress(OSError):
            for number, path in self._stored():
                if number <= at_most and (summary := self._read(path)):
                    return summary
        return None

    def store(self, summary: S) -> None:
        """Stores it if storage allows, and deletes all earlier ones but the last."""
        path = self._folder / f"{self.name}-{summary.latest_number:010}.json.gz"
        text = json.dumps({"format": FORMAT, "summary": summary}, default=vars)
        with suppress(OSError):
            if not self._may_write():
                return
            try:
                paths.write_file(path, gzip.compress(text.encode(), compresslevel=1, mtime=0))
            except OSError:
                path.unlink(missing_ok=True)
                raise
            for earlier in [old for n, old in self._stored() if n < summary.latest_number][1:]:
                earlier.unlink(missing_ok=True)

    @property
    def _folder(self) -> AnyPath:
        return self.journal / "summaries"

    def _may_write(self) -> bool:
        """A folder that another user's `shoal status` made would lock the run's owner out."""
        if not isinstance(self.journal, Path) or self._folder.exists():
            return True
        return self.journal.stat().st_uid == os.geteuid()

    def _stored(self) -> list[tuple[int, AnyPath]]:
        pattern = re.compile(rf"{self.name}-(\d+)\.json\.gz")
        named = ((pattern.fullmatch(path.name), path) for path in paths.entries(self._folder))
        return [(int(name[1]), path) for name, path in named if name][::-1]

    def _read(self, path: AnyPath) -> S | None:
        # Gzip checks a CRC-32.
        with suppress(OSError, EOFError, zlib.error, ValueError, KeyError, TypeError):
            stored = json.loads(gzip.decompress(path.read_bytes()))
            if stored["format"] == FORMAT:
                summary = TypeAdapter(self.kind).validate_python(stored["summary"])
                if segments.has_row(self.journal, summary.latest_number, summary.latest_time):
                    return summary
        return None
