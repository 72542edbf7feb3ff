"""Permutes tokens into expert order and back. Each (token, expert) pair becomes one row."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from shoal_trainers.lm.remat import checkpoint_name

Matmul = Callable[[jax.Array, jax.Array], jax.Array]  # (rows, one of the expert's matrices)
# (matmul, weights, rows, gates) -> outputs. A row's output must be proportional to its gate.
ExpertFn = Callable[[Matmul, Any, jax.Array, jax.Array], jax.Array]
RowsFn = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]  # (rows, gates, expert ids)


def grouped_experts(
    expert: ExpertFn,
    grouped_matmul: Callable[..., jax.Array],
    weights: Any,
    x: jax.Array,
    expert_ids: jax.Array,
    gates: jax.Array,
) -> jax.Array:
    """Returns each token's gated sum over its experts, computed with a grouped matmul kernel."""

    def on_rows(rows: jax.Array, gates: jax.Array, expert_ids: jax.Array) -> jax.Array:
        group_sizes = jnp.bincount(expert_ids, length=len(jax.tree.leaves(weights)[0]))

        def matmul(rows: jax.Array, matrix: jax.Array) -> jax.Array:
            return checkpoint_name(grouped_matmul(rows, matrix, group_sizes), "matmul")

        return expert(matmul, weights, rows, gates)

    return in_expert_order(on_rows, x, expert_ids, gates)


def in_expert_order(
    on_rows: RowsFn, x: jax.Array, expert_ids: jax.Array, gates: jax.Array
) -> jax.Array:
    """Permutes, applies `on_rows` to the sorted rows, unpermutes, and sums each token's rows."""
    order = jnp.argsort(expert_ids.ravel())
    inverse = jnp.zeros_like(order).at[order].set(jnp.arange(len(order)), unique_indices=True)
    order, inverse = checkpoint_name((order, inverse), "small")
    rows = _permute(jnp.repeat(x, expert_ids.shape[1], axis=0), order, inverse)
    outputs = on_rows(rows, _permute(gates.ravel(), order, inverse), expert_ids.ravel()[order])
    by_token = _permute(outputs, inverse, order).reshape(*expert_ids.shape, -1)
    return by_token.sum(1, jnp.float32).astype(x.dtype)


@jax.custom_vjp
def _permute(rows: jax.Array, order: jax.Array, inverse: jax.Array) -> jax.Array:
    """Gathers rows. Its gradient is the inverse gather, where autodiff would use a scatter."""
    return rows[order]


def _forward(rows: jax.Array, order: jax.Array, inverse: jax.Array) -> Any:
    return rows[order], inverse


def _backward(inverse: jax.Array, cotangent: jax.Array) -> Any:
    return cotangent[inverse], None, None


_permute.defvjp(_forward, _backward)
