"""Requests from `shoal stop` and `shoal resize` to the coordinator, each stored as a file."""

import time
import uuid
from typing import Any

from shoal.storage import json_files, paths
from shoal.storage.paths import AnyPath


def send(folder: AnyPath, launch: int, request: dict[str, Any]) -> None:
    """Addresses the request to one launch, so that a late request never affects the next."""
    name = f"{launch:06}-{time.time_ns()}-{uuid.uuid4().hex[:8]}.json"
    json_files.write(folder / name, request)


def receive(folder: AnyPath, launch: int) -> list[dict[str, Any]]:
    """Returns this launch's requests in the order sent, and deletes them."""
    received = []
    for path in paths.entries(folder):
        if path.name.startswith(f"{launch:06}-") and (request := json_files.read(path)) is not None:
            received.append(request)
            path.unlink(missing_ok=True)
    return received
