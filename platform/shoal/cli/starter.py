"""`shoal init`: writes a small job file, and its JSON Schema for editors."""

import json
from importlib import resources
from pathlib import Path

from shoal.errors import JobError
from shoal.job.reference import json_schema


def write_starter(destination: Path) -> Path:
    is_file = destination.suffix.lower() in (".yaml", ".yml")
    path = destination if is_file else destination / "job.yaml"
    if path.exists():
        raise JobError(f"{path} is already there; name a new file, as in shoal init other.yaml")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.with_name("shoal.schema.json").write_text(json.dumps(json_schema(), indent=2) + "\n")
    path.write_bytes((resources.files(__package__) / "starter.yaml").read_bytes())
    return path
