"""Gradient clipping by global norm, separately for each group of parameters."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from shoal.kit.optim.protocol import Arrays
from shoal.kit.parameters import Trained


def global_norm(arrays: Arrays) -> jax.Array:
    return jnp.sqrt(sum(jnp.sum(jnp.square(a.astype(jnp.float32))) for a in arrays.values()))


def clip_scales(
    gradients: Arrays, trained: Sequence[Trained], max_norm: float | None
) -> dict[str, jax.Array | float]:
    """Returns the factor for the gradients of each `Trained.clip_group`."""
    scales: dict[str, jax.Array | float] = {}
    for group in sorted({part.clip_group for part in trained}):
        members = {part.name: gradients[part.name] for part in trained if part.clip_group == group}
        scales[group] = max_norm / jnp.maximum(global_norm(members), max_norm) if max_norm else 1.0
    return scales
