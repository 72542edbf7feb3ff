"""Gradient accumulation: a function of a batch, computed a micro-batch at a time."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from shoal.parallel.layout import Layout
from shoal.trainer import Batch


class Maximum(NamedTuple):
    """Marks a statistic of which the largest value counts, not the sum. It is never below 0."""

    value: jax.Array


def accumulate(
    function: Callable[[Batch], tuple[Any, Batch]], batch: Batch, layout: Layout
) -> tuple[Any, Batch]:
    """`function` returns a tree to sum over micro-batches, and arrays with an entry an example."""
    if (count := layout.microbatches) == 1:
        return function(batch)
    by_example = jax.P(layout.batch_axes)

    def split(array: jax.Array) -> jax.Array:
        # Micro-batch i is every count-th example from i, so none leaves its device.
        return array.reshape(-1, count, *array.shape[1:], out_sharding=by_example).swapaxes(0, 1)

    def merged(array: jax.Array) -> jax.Array:
        return array.swapaxes(0, 1).reshape(-1, *array.shape[2:], out_sharding=by_example)

    def add(total: Any, microbatch: Batch) -> tuple[Any, Batch]:
        part, results = jitted(microbatch)
        total = jax.tree.map(_combined, total, part, is_leaf=lambda x: isinstance(x, Maximum))
        return total, results

    stacked = jax.tree.map(split, batch)
    jitted = jax.jit(function)  # traced once, for its shapes and for the loop
    shapes, _ = jitted.eval_shape(jax.tree.map(lambda x: x[0], stacked))
    total, results = jax.lax.scan(add, jax.tree.map(jnp.zeros_like, shapes), stacked)
    return total, jax.tree.map(merged, results)


def _combined(total: Any, part: Any) -> Any:
    return Maximum(jnp.maximum(*total, *part)) if isinstance(total, Maximum) else total + part
