"""Sparse optimizers. They update only the given table rows, which must be unique."""

from dataclasses import dataclass
from typing import Protocol

import jax
import jax.numpy as jnp

from shoal_trainers.embedding.layers.sparse_core import gather, scatter_add

Accumulators = dict[str, jax.Array]  # each has a row for every row of the table


class SparseOptimizer(Protocol):
    @property
    def lr(self) -> float: ...

    def init(self, rows: int, width: int) -> Accumulators: ...

    def direction(
        self, state: Accumulators, rows: jax.Array, gradients: jax.Array, step: jax.Array
    ) -> tuple[Accumulators, jax.Array]:
        """Returns the new state, and the update to subtract at lr = 1. `step` counts from 1."""


@dataclass(frozen=True)
class SGD:
    lr: float = 0.01

    def init(self, rows: int, width: int) -> Accumulators:
        return {}

    def direction(
        self, state: Accumulators, rows: jax.Array, gradients: jax.Array, step: jax.Array
    ) -> tuple[Accumulators, jax.Array]:
        return state, gradients


@dataclass(frozen=True)
class Adagrad:
    """Adagrad, with the update and the defaults of `optax.adagrad`."""

    lr: float = 0.01
    initial_accumulator: float = 0.1
    eps: float = 1e-7

    def init(self, rows: int, width: int) -> Accumulators:
        return {"squares": jnp.full((rows, width), self.initial_accumulator, jnp.float32)}

    def direction(
        self, state: Accumulators, rows: jax.Array, gradients: jax.Array, step: jax.Array
    ) -> tuple[Accumulators, jax.Array]:
        squares = scatter_add(state["squares"], rows, gradients**2)
        return {"squares": squares}, gradients * jax.lax.rsqrt(gather(squares, rows) + self.eps)


@dataclass(frozen=True)
class RowwiseAdam:
    """Adam with one second moment for each row, from the row's mean squared gradient.

    It is lazy: only the rows in a batch have their moments updated. The bias correction counts
    the table's steps.
    """

    lr: float = 0.001
    b1: float = 0.9
    b2: float = 0.999
    eps: float = 1e-8

    def init(self, rows: int, width: int) -> Accumulators:
        return {"mu": jnp.zeros((rows, width), jnp.float32), "nu": jnp.zeros(rows, jnp.float32)}

    def direction(
        self, state: Accumulators, rows: jax.Array, gradients: jax.Array, step: jax.Array
    ) -> tuple[Accumulators, jax.Array]:
        def ema(moment: jax.Array, sample: jax.Array, decay: float) -> tuple[jax.Array, ...]:
            moment = scatter_add(moment, rows, (1 - decay) * (sample - gather(moment, rows)))
            # Gather again: to keep the old rows alive, XLA would copy the whole moment.
            return moment, gather(moment, rows) / (1 - decay**step)

        mu, mean = ema(state["mu"], gradients, self.b1)
        nu, square = ema(state["nu"], jnp.mean(gradients**2, -1), self.b2)
        return {"mu": mu, "nu": nu}, mean / (jnp.sqrt(square)[:, None] + self.eps)
