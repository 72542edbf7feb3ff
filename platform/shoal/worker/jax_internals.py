"""The private API of JAX that every worker needs. What only CPU workers need is in `gloo`."""

from typing import Any

from jax._src import distributed


def coordination_client() -> Any:
    """Returns the client of the key-value store that `jax.distributed.initialize` started."""
    return distributed.global_state.client
