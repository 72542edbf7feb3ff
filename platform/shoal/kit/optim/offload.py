"""Updates whose optimizer state is offloaded to host memory."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax

from shoal.parallel.memory_spaces import is_on_host, placed

# An elementwise function: (weight, inputs, moments, scalars) -> (weight, moments). The inputs are
# the gradient, or a tree of arrays that have the weight's rank and broadcast to its shape.
Update = Callable[[jax.Array, Any, Sequence[jax.Array], Any], tuple[jax.Array, Any]]


def by_layer(
    update: Update, weight: jax.Array, inputs: Any, moments: Any, scalars: Any
) -> tuple[jax.Array, Any]:
    """Updates stacked layers one at a time, since moments fetched whole would save no memory."""
    on_host = is_on_host(moments[0])

    def on_device(weight: jax.Array, inputs: Any, moments: Any, scalars: Any) -> Any:
        weight, moments = update(weight, inputs, [placed(m, False) for m in moments], scalars)
        return weight, tuple(placed(moment, on_host) for moment in moments)

    if weight.ndim < 3:
        return on_device(weight, inputs, moments, scalars)
    spec = jax.typeof(weight).sharding.spec

    def spec_of(array: jax.Array) -> jax.sharding.PartitionSpec:
        return jax.P(*(axes if n > 1 else None for axes, n in zip(spec, array.shape, strict=True)))

    specs = jax.tree.map(spec_of, inputs)

    @partial(jax.shard_map, in_specs=(spec, specs, spec, jax.P()), out_specs=spec, check_vma=False)
    def on_each_device(weight: jax.Array, inputs: Any, moments: Any, scalars: Any) -> Any:
        def update_layer(layer: jax.Array, state: Any) -> Any:
            # The index is clamped, so an input with one layer serves them all.
            take = partial(jax.lax.dynamic_slice_in_dim, start_index=layer, slice_size=1)
            (old, stored), own = jax.tree.map(take, (state, inputs))
            put = partial(jax.lax.dynamic_update_slice_in_dim, start_index=layer, axis=0)
            return jax.tree.map(put, state, on_device(old, own, stored, scalars))

        return jax.lax.fori_loop(0, len(weight), update_layer, (weight, tuple(moments)))

    return on_each_device(weight, jax.reshard(inputs, specs), moments, scalars)
