"""Pipeline parallelism for a stack of layers, on the GPipe schedule.

Each sequence is one of the pipeline's micro-batches.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from shoal_trainers.lm.model.context import Aux, Context

Layer = Callable[[Context, jax.Array, Any], tuple[jax.Array, Aux]]  # (context, x, weights)


def gpipe(
    layer: Layer, local_layers: Any, num_layers: int, x: jax.Array, context: Context
) -> tuple[jax.Array, Aux]:
    """Computes a scan over `num_layers` layers, of which this pipeline stage has `local_layers`.

    Each stage brings its own sequences, and gets their outputs and aux outputs back.
    """
    stages = context.groups.pipeline
    inputs = stages.all_gather((x, context), 0)
    microbatches, depth = len(x) * stages.size, len(jax.tree.leaves(local_layers)[0])
    is_real_layer = stages.rank * depth + jnp.arange(depth) < num_layers

    def tick(received: jax.Array, time: jax.Array) -> Any:
        index = time - stages.rank
        first, context = jax.tree.map(lambda a: jax.lax.dynamic_slice_in_dim(a, index, 1), inputs)

        def run_layer(x: jax.Array, scanned: Any) -> Any:
            weights, is_real = scanned
            # In a bubble or a padding layer all tokens are masked, so none goes to an expert.
            active = is_real & (index >= 0) & (index < microbatches)
            return layer(replace(context, token_mask=context.token_mask & active), x, weights)

        x = jnp.where(stages.rank == 0, first, received)
        x, aux = jax.lax.scan(run_layer, x, (local_layers, is_real_layer))
        return stages.ppermute_to_next(x), (x[0], jax.tree.map(lambda a: a[:, 0], aux))

    _, ticks = jax.lax.scan(tick, jnp.zeros_like(x[:1]), jnp.arange(microbatches + stages.size - 1))
    x, aux = jax.tree.map(
        lambda a: jax.lax.dynamic_slice_in_dim(a, stages.rank, microbatches), ticks
    )
    x = stages.reduce_scatter(jnp.where(stages.rank == stages.size - 1, x, 0), 0)
    aux = stages.all_to_all(aux, split_axis=0, concat_axis=1)  # [batch, layer, ...]
    return x, jax.tree.map(lambda a: a.swapaxes(0, 1)[:num_layers], aux)
