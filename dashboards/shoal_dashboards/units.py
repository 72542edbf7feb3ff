"""Formats quantities for people to read."""

from humanize import naturalsize


def format_bytes(size: float) -> str:
    return naturalsize(size, binary=True)
