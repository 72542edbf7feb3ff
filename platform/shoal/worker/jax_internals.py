"""The private API of JAX that every worker needs. What only CPU workers need is in `gloo`."""

from typing import Any

from jax._src import distributed, xla_bridge


def coordination_client() -> Any:
    """Returns the client of the key-value store that `jax.distributed.initialize` started."""
    return distributed.global_state.client


def has_devices() -> bool:
    """Tells whether JAX has chosen its devices, without making it do so."""
    return xla_bridge.backends_are_initialized()
