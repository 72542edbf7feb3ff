"""How `shoal stop` and `shoal resize` reach a coordinator: one file a request."""

import time
import uuid
from typing import Any

from shoal.rundir import records
from shoal.storage import places
from shoal.storage.places import Place


def send(folder: Place, launch: int, request: dict[str, Any]) -> None:
    """Addressed to one launch, so that a request which comes too late never stops the next."""
    name = f"{launch:06}-{time.time_ns()}-{uuid.uuid4().hex[:8]}.json"
    records.write(folder / name, request)


def receive(folder: Place, launch: int) -> list[dict[str, Any]]:
    received = []
    for path in places.entries(folder):
        if path.name.startswith(f"{launch:06}-") and (request := records.read(path)) is not None:
            received.append(request)
            path.unlink(missing_ok=True)
    return received
