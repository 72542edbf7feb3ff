"""Keeps passwords out of messages, logs and stored jobs."""

import re
from collections.abc import Mapping

_SECRET_NAME = re.compile(r"(?i)PASSW|SECRET|CREDENTIAL|(TOKEN|KEY|PWD|PASS)(_|$)")


def without_credentials(text: str) -> str:
    text = re.sub(r"(?<=://)([^/\s:@]*:[^@\s]*@)?([^/\s]*@)?", "", text)
    return re.sub(
        r"(?i)([?&][\w-]*(password|pwd|secret|token|signature|key)=)[^&\s'\"]*", r"\1", text
    )


def without_secrets(variables: Mapping[str, str]) -> dict[str, str]:
    return {
        name: "hidden" if _SECRET_NAME.search(name) else without_credentials(value)
        for name, value in variables.items()
    }
