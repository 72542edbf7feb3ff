"""Checks the address of the Ray cluster that a run joins, without importing Ray."""

import os
import socket
import sys

from shoal.errors import JobError

_CONNECT_S = 10


def checked_address(given: str | None) -> str | None:
    """Returns the address to join, or None to use an existing connection or a private cluster."""
    address = given or os.environ.get("RAY_ADDRESS")
    if not address or ("ray" in sys.modules and sys.modules["ray"].is_initialized()):
        return None
    if "://" in address:
        raise cannot_join(address, "shoal run takes the head's host:port")
    host, _, port = address.rpartition(":")
    try:
        if port.isdecimal():  # Ray itself would retry for minutes
            socket.create_connection((host.strip("[]"), int(port)), _CONNECT_S).close()
    except (OSError, OverflowError) as error:
        raise cannot_join(address, error) from None
    return address


def cannot_join(address: str, reason: object) -> JobError:
    return JobError(
        f"address = {address!r}: cannot join that Ray cluster ({reason}). "
        "Run this on one of its nodes, or use shoal submit with the dashboard's address"
    )
