"""What every layer of one forward pass is told, and what it reports back."""

from dataclasses import dataclass

import jax

from shoal_trainers.moe.rope import Rotation

Readings = dict[str, jax.Array]  # by name, each with the batch as its first axis


@dataclass(frozen=True)
class Context:
    segments: jax.Array  # [batch, length]: each token's document, 0 for padding
    rotation: Rotation
    sparse: bool  # attend to the indexer's top-k keys only
    wanted: frozenset[str]  # which of the readings `indexer`, `recall` and `balance` to compute

    @property
    def real(self) -> jax.Array:
        return self.segments > 0
