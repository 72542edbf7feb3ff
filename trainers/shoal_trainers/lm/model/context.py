"""What every layer of one forward pass is told, and what it reports back."""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp

from shoal_trainers.lm.kernels.select import Kernels
from shoal_trainers.lm.kernels.tiles import Span
from shoal_trainers.lm.model.rope import Rotation
from shoal_trainers.lm.parallel.collectives import Devices, Group

Readings = dict[str, jax.Array]  # by name, each with the batch as its first axis
_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Context:
    """Its arrays cover the whole of this device's rows, [row, token, ...]."""

    real: jax.Array  # false for padding
    span: Span
    rotation: Rotation
    devices: Devices = field(metadata=_STATIC)
    kernels: Kernels = field(metadata=_STATIC)
    sparse: bool = field(metadata=_STATIC)  # attend to the indexer's top-k keys only
    wanted: frozenset[str] = field(metadata=_STATIC)  # the readings to compute

    def shared_by(self, group: Group) -> "Context":
        """For this device's part of the rows."""
        return group.own(self, 1)


def span_of(positions: jax.Array, window: int | None) -> Span:
    """A token sees its own document up to itself."""
    place = jnp.broadcast_to(jnp.arange(positions.shape[1]), positions.shape)
    return Span(place - (jnp.minimum(positions, window - 1) if window else positions), place)
