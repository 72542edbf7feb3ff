"""Temporary changes to process-wide settings, for options that a library takes no argument for."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager


@contextmanager
def environment(changes: Mapping[str, str | None]) -> Iterator[None]:
    """Sets environment variables for the block; None unsets one.

    The whole environment is restored afterwards, since `ray.init` sets variables of its own.
    """
    before = dict(os.environ)
    try:
        _update_environment(changes)
        yield
    finally:
        _update_environment({name: before.get(name) for name in {*before, *os.environ}})


@contextmanager
def attribute(owner: object, name: str, value: object) -> Iterator[None]:
    """Replaces an attribute for the block. Raises `AttributeError` if there is none to replace."""
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


def _update_environment(changes: Mapping[str, str | None]) -> None:
    for name, value in changes.items():
        if value is None:
            os.environ.pop(name, None)
        elif os.environ.get(name) != value:
            os.environ[name] = value
