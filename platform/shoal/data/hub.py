"""Finds a folder in Hugging Face format, given a path or a hub id."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from shoal.errors import JobError, MissingInput, first_line
from shoal.job.path_keys import is_url
from shoal.storage.text_io import open_text


def local_path(key: str, name: str, patterns: Sequence[str]) -> Path:
    """Returns `name` if it is a path, or else downloads the hub's files that match `patterns`."""
    if is_url(name):
        raise JobError(f"{key} = {name!r}: copy it to a folder that every host has, and name that")
    if Path(name).is_absolute():
        if not Path(name).exists():
            raise MissingInput(
                f"{key} = {name!r}: no such file or folder; check the path, "
                "or give a hub id as owner/name"
            )
        return Path(name)
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, allow_patterns=list(patterns)))
    except Exception as error:  # the hub's client raises its own kinds and its HTTP library's
        reason = first_line(error)
        raise MissingInput(
            f"{key} = {name!r}: not a local path, and the hub did not serve it ({reason}); "
            "check the name, or download it and give the folder"
        ) from None


def read_json(path: Path) -> dict[str, Any]:
    with open_text(path) as file:
        try:
            content = json.load(file)
        except json.JSONDecodeError as error:
            raise JobError(f"{path}, line {error.lineno}: not JSON ({error.msg})") from None
    if not isinstance(content, dict):
        raise JobError(f"{path}: should hold a JSON object")
    return content
