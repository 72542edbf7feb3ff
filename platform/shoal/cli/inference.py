"""What `shoal eval` and `shoal generate` read from their arguments."""

import os
import re
import sys
from collections.abc import Sequence
from typing import Any

from shoal.errors import JobError
from shoal.job.data import Data
from shoal.job.schema import Job
from shoal.job.yaml_loader import parse_value

_OVERRIDE = r"(trainer|(model|data|mesh|cluster|optimizer|objective)\.[\w.]+)="


def sets_and_overrides(arguments: Sequence[str]) -> tuple[dict[str, Any], list[str]]:
    """Tells `PATH` and `NAME=PATH` from an override, whose key is dotted or a job's own."""
    sets, overrides = {}, []
    for argument in arguments:
        pair = None if _exists(argument) else re.fullmatch(r"([\w.-]+)=(.*)", argument, re.DOTALL)
        name, text = pair.groups() if pair else (argument, argument)
        if pair and ("." in name or (name in Job.model_fields and not _exists(text))):
            overrides.append(argument)
        elif pair and name in Data.model_fields and text.isdecimal() and not _exists(text):
            raise JobError(f"{argument} names no data set; did you mean data.{argument}?")
        elif name in sets:
            raise JobError(f"DATA has {name!r} twice; give each set once, under its own name")
        else:
            sets[name] = parse_value(text) if re.fullmatch(r"\[.*\]", text) else text
    return sets, overrides


def prompt_and_overrides(arguments: Sequence[str]) -> tuple[str, list[str]]:
    """Reads the prompt from standard input if it is no argument, less one final newline."""
    overrides = [argument for argument in arguments if re.match(_OVERRIDE, argument)]
    prompts = [argument for argument in arguments if argument not in overrides]
    if len(prompts) > 1:
        raise JobError(f"PROMPT is {len(prompts)} arguments, {prompts}; put quotes around it")
    if prompts:
        return prompts[0], overrides
    if sys.stdin.isatty():
        print("Type the prompt, and then Ctrl-D on a line of its own.", file=sys.stderr)
    text = sys.stdin.buffer.read().decode("utf-8-sig", "surrogateescape")
    return re.sub(r"\r?\n\Z", "", text), overrides


def _exists(path: str) -> bool:
    return bool(path) and os.path.exists(path)  # noqa: PTH110 (never raises)
