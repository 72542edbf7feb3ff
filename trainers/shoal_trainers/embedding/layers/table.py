"""An embedding table whose rows are sharded over the mesh, with its lookups and updates."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from shoal.parallel.layout import Axes
from shoal_trainers.embedding.layers import sharding
from shoal_trainers.embedding.layers.all_to_all import AllToAll
from shoal_trainers.embedding.layers.features import Bag
from shoal_trainers.embedding.layers.optimizers import SGD, SparseOptimizer
from shoal_trainers.embedding.layers.sparse_core import NO_ROW, round_to_lanes, scatter_add
from shoal_trainers.embedding.layers.state import TableState

MAX_ROWS = 2_000_000_000  # ids are int32


@dataclass(frozen=True)
class Table:
    """Describes a float32 embedding table of `rows` by `width`, and how it is trained."""

    rows: int
    width: int
    optimizer: SparseOptimizer = SGD()  # noqa: RUF009 (frozen)
    initializer: Callable[..., jax.Array] = jax.nn.initializers.normal(0.01)  # noqa: RUF009
    frozen: bool = False  # a frozen table still keeps its optimizer state

    def __post_init__(self) -> None:
        if not (0 < self.rows <= MAX_ROWS and self.width > 0):
            raise ValueError(
                f"a table of {self.rows} rows by {self.width}: it should have from 1 to "
                f"{MAX_ROWS:,} rows, and a width of 1 or more"
            )

    @property
    def stored_rows(self) -> int:
        """`rows`, padded so that any usual number of devices divides it. No id reads padding."""
        unit = 3 * min(4096, max(16, 1 << (self.rows // 200).bit_length()))
        return -(-self.rows // unit) * unit


class ShardedTable(nnx.Module):
    """A table's state. Its bags' weights include the combiner, so a lookup is a weighted sum."""

    def __init__(self, table: Table, axes: Sequence[str] | None, key: jax.Array) -> None:
        self.table, self.wanted_axes = table, None if axes is None else tuple(axes)

        def make(key: jax.Array) -> Any:
            weight = table.initializer(key, (table.rows, table.width), jnp.float32)
            weight = jnp.pad(weight, [(0, table.stored_rows - table.rows), (0, 0)])
            return weight, table.optimizer.init(*weight.shape)

        table_axes = sharding.dividing_axes(table.stored_rows, axes)
        weight, accumulators = sharding.init_sharded(make, table_axes, key)
        self.weight = TableState(weight)
        self.accumulators = nnx.data({n: TableState(array) for n, array in accumulators.items()})
        self.steps = TableState(jnp.zeros((), jnp.int32))

    def lookup(self, bags: Sequence[Bag]) -> list[jax.Array]:
        all_to_all = self._all_to_all()

        def on_device(_: None, sharded: Any) -> list[jax.Array]:
            shard, bags = sharded
            rows = all_to_all.lookup(shard, _flat_ids(bags))
            ends = itertools.accumulate((bag.ids.size for bag in bags), initial=0)
            return [
                _combine(rows[start:end], bag.weights)
                for bag, (start, end) in zip(bags, itertools.pairwise(ends), strict=True)
            ]

        sharded = self.weight.get_value(), _shard_batch(bags, all_to_all.axes)
        found = sharding.run_per_shard(on_device, all_to_all.axes, None, sharded)
        return [
            sharding.resize_and_shard(activations, len(bag.ids), sharding.axes_of(bag.ids))
            for bag, activations in zip(bags, found, strict=True)
        ]

    def update(self, bags: Sequence[Bag], gradients: Sequence[jax.Array], scale: Any) -> None:
        all_to_all, optimizer = self._all_to_all(), self.table.optimizer

        def on_device(replicated: Any, sharded: Any) -> Any:
            (step, rate), (state, bags, gradients) = replicated, sharded

            def apply(state: Any, rows: jax.Array, sums: jax.Array) -> Any:
                accumulators, direction = optimizer.direction(state[1], rows, sums, step)
                return scatter_add(state[0], rows, -rate * direction), accumulators

            return all_to_all.send_gradients(
                apply, state, _flat_ids(bags), _gradients_by_id(bags, gradients)
            )

        steps, variables = self.steps.get_value(), self.accumulators
        state = self.weight.get_value(), {n: v.get_value() for n, v in variables.items()}
        replicated = steps + 1, jnp.float32(optimizer.lr * scale)
        sharded = (
            state,
            _shard_batch(bags, all_to_all.axes),
            _shard_batch(gradients, all_to_all.axes),
        )
        weight, accumulators = sharding.run_per_shard(
            on_device, all_to_all.axes, replicated, sharded
        )
        self.weight.set_value(weight)
        for name, array in accumulators.items():
            variables[name].set_value(array)
        self.steps.set_value(steps + jnp.array([_is_used(bag).any() for bag in bags]).any())

    def squared_norm(self, bags: Sequence[Bag], gradients: Sequence[jax.Array]) -> jax.Array:
        """Returns the squared norm of the table's gradient, without reading the table."""
        all_to_all = self._all_to_all()

        def on_device(_: None, sharded: Any) -> jax.Array:
            def add_squares(total: jax.Array, rows: jax.Array, sums: jax.Array) -> jax.Array:
                return total + jnp.sum(sums**2)

            return all_to_all.send_gradients(
                add_squares, jnp.zeros(1), _flat_ids(sharded[0]), _gradients_by_id(*sharded)
            )

        sharded = _shard_batch(bags, all_to_all.axes), _shard_batch(gradients, all_to_all.axes)
        return sharding.run_per_shard(on_device, all_to_all.axes, None, sharded).sum()

    def _all_to_all(self) -> AllToAll:
        weight = self.weight.get_value()
        if sharding.is_explicit():
            axes = sharding.axes_of(weight)
        else:
            axes = sharding.dividing_axes(len(weight), self.wanted_axes)
        return AllToAll(axes, len(weight) // sharding.devices_along(axes))


def _shard_batch(batch: Sequence[Any], axes: Axes) -> list[Any]:
    devices = sharding.devices_along(axes)
    return jax.tree.map(
        lambda array: sharding.resize_and_shard(array, -(-len(array) // devices) * devices, axes),
        [*batch],
    )


def _is_used(bag: Bag) -> jax.Array:
    return (bag.weights != 0) & ~jnp.isnan(bag.weights)


def _flat_ids(bags: Sequence[Bag]) -> jax.Array:
    return _concatenate([jnp.where(_is_used(bag), bag.ids, NO_ROW).ravel() for bag in bags], NO_ROW)


def _gradients_by_id(bags: Sequence[Bag], gradients: Sequence[jax.Array]) -> jax.Array:
    parts = (b.weights[..., None] * g[..., None, :] for b, g in zip(bags, gradients, strict=True))
    return _concatenate([part.reshape(-1, part.shape[-1]) for part in parts], 0)


def _concatenate(parts: list[jax.Array], pad_value: Any) -> jax.Array:
    count = sum(map(len, parts))
    rest = jnp.full((round_to_lanes(count) - count, *parts[0].shape[1:]), pad_value, parts[0].dtype)
    return jnp.concatenate([*parts, rest])


def _combine(rows: jax.Array, weights: jax.Array) -> jax.Array:
    rows, weights = rows.reshape(*weights.shape, rows.shape[-1]), weights[..., None]
    return jnp.where(weights == 0, 0, weights * rows).sum(-2)
