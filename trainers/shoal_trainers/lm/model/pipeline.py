"""A stack's layers over the stages of a pipeline, on GPipe's schedule. A row is a micro-batch."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from shoal_trainers.lm.model.context import Context, Readings

Layer = Callable[[Context, jax.Array, Any], tuple[jax.Array, Readings]]  # takes its weights last


def pipelined(
    layer: Layer, slots: Any, layers: int, x: jax.Array, context: Context
) -> tuple[jax.Array, Readings]:
    """Equals a scan over all `layers`, of which `slots` stacks this stage's weights.

    Each stage brings rows of its own, and gets them back with their readings.
    """
    stages = context.devices.pipeline
    queue = stages.gather((x, context), 0)
    rows, depth = len(x) * stages.size, len(jax.tree.leaves(slots)[0])
    filled = stages.index * depth + jnp.arange(depth) < layers

    def tick(received: jax.Array, time: jax.Array) -> Any:
        row = time - stages.index
        fresh, context = jax.tree.map(lambda a: jax.lax.dynamic_slice_in_dim(a, row, 1), queue)

        def through_slot(x: jax.Array, slot: Any) -> Any:
            weights, is_filled = slot
            busy = is_filled & (row >= 0) & (row < rows)  # otherwise no token goes to an expert
            return layer(replace(context, real=context.real & busy), x, weights)

        x = jnp.where(stages.index == 0, fresh, received)
        x, readings = jax.lax.scan(through_slot, x, (slots, filled))
        return stages.pass_on(x), (x[0], jax.tree.map(lambda a: a[:, 0], readings))

    _, ticks = jax.lax.scan(tick, jnp.zeros_like(x[:1]), jnp.arange(rows + stages.size - 1))
    x, readings = jax.tree.map(lambda a: jax.lax.dynamic_slice_in_dim(a, stages.index, rows), ticks)
    x = stages.sum_scatter(jnp.where(stages.index == stages.size - 1, x, 0), 0)
    readings = stages.exchange(readings, split=0, join=1)  # [row, layer, ...]
    return x, jax.tree.map(lambda a: a.swapaxes(0, 1)[:layers], readings)
