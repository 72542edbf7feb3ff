"""Quantities as people read them."""

from humanize import naturalsize


def format_bytes(size: float) -> str:
    return naturalsize(size, binary=True)
