"""Requests to the coordinator, such as `shoal stop`'s, each stored as a file.

A request is in its file's name, because a full disk still has room for an empty file. It is in
the content too, if that fits, which is where Shoal 0.1 writes and reads it.
"""

import base64
import json
import time
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

from shoal.storage import json_files, paths
from shoal.storage.paths import AnyPath

_MAX_NAME = 255


def send(folder: AnyPath, launch: int, request: dict[str, Any]) -> None:
    """Addresses the request to one launch, so that a late request never affects the next."""
    stem = f"{launch:06}-{time.time_ns()}-{uuid.uuid4().hex[:8]}"
    encoded = base64.urlsafe_b64encode(json.dumps(request, separators=(",", ":")).encode())
    path = folder / f"{stem}.{encoded.decode().rstrip('=')}.json"
    if len(path.name) > _MAX_NAME:
        json_files.write(folder / f"{stem}.json", request)
    elif isinstance(path, Path):
        folder.mkdir(parents=True, exist_ok=True)
        path.touch()
        with suppress(OSError):  # the disk is full, or the request has been received already
            json_files.overwrite(path, request)
    else:
        json_files.write(path, request)


def receive(folder: AnyPath, launch: int) -> list[dict[str, Any]]:
    """Returns this launch's requests in the order sent, and deletes them. An error loses none."""
    received = []
    try:
        for path in paths.entries(folder):
            if path.name.startswith(f"{launch:06}-") and isinstance(request := _read(path), dict):
                path.unlink(missing_ok=True)
                received.append(request)
    except OSError:
        if not received:
            raise
    return received


def _read(path: AnyPath) -> object:
    with suppress(ValueError):
        _, encoded, _ = path.name.split(".")
        return json.loads(base64.urlsafe_b64decode(f"{encoded}=="))
    return json_files.read(path)
