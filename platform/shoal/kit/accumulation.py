"""A function of a batch, computed a micro-batch at a time."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from shoal.parallel.layout import Layout
from shoal.trainer import Batch


def accumulate(
    function: Callable[[Batch], tuple[Any, Batch]], batch: Batch, layout: Layout
) -> tuple[Any, Batch]:
    """`function` gives a tree to add up, and arrays with a row for each of its own."""
    if (count := layout.microbatches) == 1:
        return function(batch)
    by_row = jax.P(layout.batch_axes)

    def dealt(rows: jax.Array) -> jax.Array:
        # Micro-batch i is every count-th row from i, so no row leaves its device.
        return rows.reshape(-1, count, *rows.shape[1:], out_sharding=by_row).swapaxes(0, 1)

    def collected(rows: jax.Array) -> jax.Array:
        return rows.swapaxes(0, 1).reshape(-1, *rows.shape[2:], out_sharding=by_row)

    def add(total: Any, rows: Batch) -> tuple[Any, Batch]:
        part, results = jitted(rows)
        return optax.tree.add(total, part), results

    stacked = jax.tree.map(dealt, batch)
    jitted = jax.jit(function)  # traced once, for its shapes and for the loop
    shapes, _ = jitted.eval_shape(jax.tree.map(lambda x: x[0], stacked))
    total, results = jax.lax.scan(add, jax.tree.map(jnp.zeros_like, shapes), stacked)
    return total, jax.tree.map(collected, results)
