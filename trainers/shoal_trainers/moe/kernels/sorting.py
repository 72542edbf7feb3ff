"""Rows into their experts' order, and back."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

# (rows, their gates, their experts) to the rows' outputs
OnRows = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]


def in_expert_order(
    apply: OnRows, rows: jax.Array, gates: jax.Array, expert: jax.Array
) -> jax.Array:
    order = jnp.argsort(expert)
    place = jnp.zeros_like(order).at[order].set(jnp.arange(len(order)), unique_indices=True)
    outputs = apply(_permute(rows, order, place), _permute(gates, order, place), expert[order])
    return _permute(outputs, place, order)


@jax.custom_vjp
def _permute(rows: jax.Array, order: jax.Array, inverse: jax.Array) -> jax.Array:
    """Its gradient is the inverse gather, where autodiff would scatter."""
    return rows[order]


def _forward(rows: jax.Array, order: jax.Array, inverse: jax.Array) -> Any:
    return rows[order], inverse


def _backward(inverse: jax.Array, cotangent: jax.Array) -> Any:
    return cotangent[inverse], None, None


_permute.defvjp(_forward, _backward)
