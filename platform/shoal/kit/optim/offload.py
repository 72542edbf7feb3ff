"""Updates whose optimizer state is offloaded to host memory."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax

from shoal.parallel.memory_spaces import is_on_host, placed

# An elementwise function: (weight, gradient, moments, scalars) -> (weight, moments)
Update = Callable[[jax.Array, jax.Array, Sequence[jax.Array], Any], tuple[jax.Array, Any]]


def by_layer(
    update: Update, weight: jax.Array, gradient: jax.Array, moments: Any, scalars: Any
) -> tuple[jax.Array, Any]:
    """Updates stacked layers one at a time, since moments fetched whole would save no memory."""
    on_host = is_on_host(moments[0])

    def on_device(weight: jax.Array, gradient: jax.Array, moments: Any, scalars: Any) -> Any:
        weight, moments = update(weight, gradient, [placed(m, False) for m in moments], scalars)
        return weight, tuple(placed(moment, on_host) for moment in moments)

    if weight.ndim < 3:
        return on_device(weight, gradient, moments, scalars)
    spec = jax.typeof(weight).sharding.spec

    @partial(jax.shard_map, in_specs=(spec, spec, spec, jax.P()), out_specs=spec, check_vma=False)
    def on_each_device(weight: jax.Array, gradient: jax.Array, moments: Any, scalars: Any) -> Any:
        def update_layer(layer: jax.Array, state: Any) -> Any:
            take = partial(jax.lax.dynamic_slice_in_dim, start_index=layer, slice_size=1)
            old, stored = jax.tree.map(take, state)
            put = partial(jax.lax.dynamic_update_slice_in_dim, start_index=layer, axis=0)
            return jax.tree.map(put, state, on_device(old, take(gradient), stored, scalars))

        return jax.lax.fori_loop(0, len(weight), update_layer, (weight, tuple(moments)))

    return on_each_device(weight, jax.reshard(gradient, spec), moments, scalars)
