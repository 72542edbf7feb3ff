"""Arrays in device memory or in pinned host memory, and the bytes that they take there."""

import math
from typing import Any

import jax

ON_HOST = "pinned_host"


def shard_bytes(tree: Any, on_host: bool | None = None) -> int:
    """Returns one device's share of real or abstract arrays, in one memory space or in both."""
    return sum(
        math.prod(array.sharding.shard_shape(array.shape)) * array.dtype.itemsize
        for array in jax.tree.leaves(tree)
        if on_host in (None, array.sharding.memory_kind == ON_HOST)
    )


def is_on_host(array: jax.Array) -> bool:
    return jax.typeof(array).memory_space == jax.memory.Space.Host


def placed(array: jax.Array, on_host: bool) -> jax.Array:
    if is_on_host(array) == on_host:
        return array
    return jax.device_put(array, jax.memory.Space.Host if on_host else jax.memory.Space.Device)
