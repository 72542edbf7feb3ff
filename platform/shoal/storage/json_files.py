"""Reads and writes small JSON files.

A writer may die half-way, so a file that does not parse counts as not written.
"""

import json
import os
from typing import Any

from shoal.storage.bucket import BucketPath
from shoal.storage.paths import AnyPath


def write(path: AnyPath, content: Any, *, exclusive: bool = False) -> None:
    """Writes the file. With `exclusive`, raises `FileExistsError` if it is already there."""
    path.parent.mkdir(parents=True, exist_ok=True)
    _store(path, "x" if exclusive else "w", content)


def overwrite(path: AnyPath, content: Any) -> None:
    """Rewrites the file in place, so that a full disk or a pause never leaves it empty."""
    _store(path, "r+", content)


def _store(path: AnyPath, mode: str, content: Any) -> None:
    text = json.dumps(content, separators=(",", ":"))
    if isinstance(path, BucketPath):
        path.write_bytes(text.encode(), exclusive=mode == "x")
        return
    with path.open(mode, encoding="utf-8") as file:
        file.write(text)
        file.truncate()
        os.fsync(file.fileno())


def read(path: AnyPath) -> Any | None:
    """Returns the file's content, or None if it is missing or incomplete."""
    try:
        return json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None
