"""Identifies the code that a launch runs, for the journal and for MLflow."""

import hashlib
import os
import subprocess
import sys
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from shoal.driver.preflight import CheckedJob

_GIT_S = 2


def code_version(checked: CheckedJob) -> dict[str, str]:
    """The commit is that of the user's trainer or optimizer, or else of the current directory."""
    found = {"shoal": metadata.version("shoal"), "jax": metadata.version("jax")}
    for module in (name.partition(":")[0] for name in checked.job.user_code):
        with suppress(OSError):  # `shoal submit` ships files without their repository
            source = Path(getattr(sys.modules.get(module), "__file__", None) or "").read_bytes()
            found[f"sha256.{module}"] = hashlib.sha256(source).hexdigest()[:16]
    with suppress(OSError, subprocess.SubprocessError):
        described = subprocess.run(
            ["git", "describe", "--always", "--dirty", "--abbrev=64", "--exclude=*"],
            cwd=checked.import_root.partition(os.pathsep)[0] or None,
            capture_output=True,
            text=True,
            timeout=_GIT_S,
            check=True,
        )
        commit, dirty, _ = described.stdout.strip().partition("-dirty")
        found |= {"git_commit": commit, "git_dirty": str(bool(dirty)).lower()}
    return found
