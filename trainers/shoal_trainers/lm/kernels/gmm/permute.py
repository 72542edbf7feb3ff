"""Rows into their experts' order, and back."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from shoal_trainers.lm.remat import kept

Product = Callable[[jax.Array, jax.Array], jax.Array]  # of rows and one of the expert's matrices
# On (matrices, rows, gates). A row's output is proportional to its gate.
Expert = Callable[[Product, Any, jax.Array, jax.Array], jax.Array]
OnRows = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]  # on (rows, gates, their experts)


def sorted_experts(
    expert: Expert, grouped_matmul: Callable[..., jax.Array], matrices: Any, *routed: jax.Array
) -> jax.Array:
    """As `tiled_experts`, for a kernel that multiplies each group of rows by its own matrix."""

    def on_rows(rows: jax.Array, gates: jax.Array, chosen: jax.Array) -> jax.Array:
        sizes = jnp.bincount(chosen, length=len(jax.tree.leaves(matrices)[0]))

        def product(rows: jax.Array, matrix: jax.Array) -> jax.Array:
            return kept("product", grouped_matmul(rows, matrix, sizes))

        return expert(product, matrices, rows, gates)

    return in_expert_order(on_rows, *routed)


def in_expert_order(apply: OnRows, x: jax.Array, choices: jax.Array, gates: jax.Array) -> jax.Array:
    """Each token's sum over its choices, each of which `apply` gets as a row."""
    order = jnp.argsort(choices.ravel())
    place = jnp.zeros_like(order).at[order].set(jnp.arange(len(order)), unique_indices=True)
    order, place = kept("small", (order, place))
    rows = _permute(jnp.repeat(x, choices.shape[1], axis=0), order, place)
    outputs = apply(rows, _permute(gates.ravel(), order, place), choices.ravel()[order])
    by_token = _permute(outputs, place, order).reshape(*choices.shape, -1)
    return by_token.sum(1, jnp.float32).astype(x.dtype)


@jax.custom_vjp
def _permute(rows: jax.Array, order: jax.Array, inverse: jax.Array) -> jax.Array:
    """Its gradient is the inverse gather, where autodiff would scatter."""
    return rows[order]


def _forward(rows: jax.Array, order: jax.Array, inverse: jax.Array) -> Any:
    return rows[order], inverse


def _backward(inverse: jax.Array, cotangent: jax.Array) -> Any:
    return cotangent[inverse], None, None


_permute.defvjp(_forward, _backward)
