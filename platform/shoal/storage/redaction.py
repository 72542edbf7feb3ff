"""Keeps passwords out of messages, logs and stored jobs."""

import re


def without_credentials(text: str) -> str:
    text = re.sub(r"(?<=://)([^/\s:@]*:[^@\s]*@)?([^/\s]*@)?", "", text)
    return re.sub(
        r"(?i)([?&][\w-]*(password|pwd|secret|token|signature|key)=)[^&\s'\"]*", r"\1", text
    )
