"""The state of a launch that prepares data, and so has written nothing to the journal yet."""

from contextlib import suppress
from typing import NamedTuple

from shoal.storage import json_files
from shoal.storage.paths import AnyPath


class Progress(NamedTuple):
    launch: int
    state: str
    detail: str
    chat_date: str  # a launch that goes on the next day must render chats in the same way


def write(file: AnyPath, progress: Progress) -> None:
    with suppress(OSError):
        json_files.write(file, progress._asdict())


def read(file: AnyPath) -> Progress | None:
    with suppress(OSError):
        if found := json_files.read(file):
            return Progress(**found)
    return None
