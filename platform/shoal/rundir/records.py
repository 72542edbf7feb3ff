"""Small JSON files that are written whole.

A writer may die half-way, so a file that does not parse counts as not written.
"""

import json
import os
from pathlib import Path
from typing import Any


def write(path: Path, content: Any, *, exclusive: bool = False) -> None:
    """With `exclusive`, raises `FileExistsError` unless this call made the file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    _store(path, "x" if exclusive else "w", content)


def overwrite(path: Path, content: Any) -> None:
    """In place, so that a full disk or a pause half-way never leaves the file empty."""
    _store(path, "r+", content)


def _store(path: Path, mode: str, content: Any) -> None:
    with path.open(mode, encoding="utf-8") as file:
        file.write(json.dumps(content, separators=(",", ":")))
        file.truncate()
        os.fsync(file.fileno())


def read(path: Path) -> Any | None:
    try:
        return json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None


def entries(folder: Path) -> list[Path]:
    try:
        return sorted(folder.iterdir())
    except (FileNotFoundError, NotADirectoryError):
        return []
