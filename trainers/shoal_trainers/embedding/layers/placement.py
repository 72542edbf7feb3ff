"""Where rows lie, whether the current mesh has explicit axes, automatic ones, or none."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from shoal.parallel.layout import Axes, dividing


def dividing_axes(rows: int, wanted: Sequence[str] | None = None) -> Axes:
    mesh = jax.sharding.get_abstract_mesh()
    if unknown := set(wanted or ()) - set(mesh.axis_names):
        raise ValueError(
            f"axes = {sorted(unknown)} are not in the current mesh, which has "
            f"{[*mesh.axis_names]}; set one with jax.set_mesh"
        )
    return dividing([mesh.axis_names if wanted is None else wanted], [rows], mesh.shape)[0] or ()


def is_explicit() -> bool:
    return bool(jax.sharding.get_abstract_mesh().explicit_axes)


def axes_of(array: jax.Array) -> Axes:
    """The explicit axes that split its rows."""
    first = next(iter(jax.typeof(array).sharding.spec), None)
    return (first,) if isinstance(first, str) else tuple(first or ())


def devices_along(axes: Axes) -> int:
    return math.prod(jax.sharding.get_abstract_mesh().shape[axis] for axis in axes)


def with_rows(array: jax.Array, rows: int, axes: Axes) -> jax.Array:
    """Cut, or filled up with zeros; then split over the axes."""
    if len(array) != rows:
        array = _split(array, ())[:rows]
        array = jnp.pad(array, [(0, rows - len(array))] + [(0, 0)] * (array.ndim - 1))
    return _split(array, axes)


def made_in_shards(make: Callable[..., Any], axes: Axes, *arguments: Any) -> Any:
    """Each device makes only its own rows of the arrays."""
    if not axes:
        return make(*arguments)
    if is_explicit():
        return jax.jit(jax.sharding.auto_axes(make, out_sharding=jax.P(axes)))(*arguments)
    return jax.jit(make, out_shardings=jax.P(axes))(*arguments)


def on_each_device(function: Callable[..., Any], axes: Axes, shared: Any, split: Any) -> Any:
    """`function(shared, split)`, where `split` and the results are split by rows."""
    if jax.sharding.get_abstract_mesh().empty:
        return jax.jit(function)(shared, split)
    rows = jax.P(axes or None)
    mapped = jax.shard_map(function, in_specs=(jax.P(), rows), out_specs=rows, check_vma=False)
    return jax.jit(mapped)(shared, split)


def _split(array: jax.Array, axes: Axes) -> jax.Array:
    return jax.reshard(array, jax.P(axes or None)) if is_explicit() else array
