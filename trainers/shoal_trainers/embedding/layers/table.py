"""One table with its rows spread over the mesh: lookups and updates for its features' bags."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from shoal.parallel.layout import Axes
from shoal_trainers.embedding.layers import placement
from shoal_trainers.embedding.layers.exchange import Exchange, in_lanes
from shoal_trainers.embedding.layers.features import Bag
from shoal_trainers.embedding.layers.optimizers import SGD, SparseOptimizer
from shoal_trainers.embedding.layers.sparse_core import NO_ROW, add
from shoal_trainers.embedding.layers.state import TableState

MOST_ROWS = 2_000_000_000  # ids are int32


@dataclass(frozen=True)
class Table:
    rows: int
    width: int
    optimizer: SparseOptimizer = SGD()  # noqa: RUF009 (frozen)
    initializer: Callable[..., jax.Array] = jax.nn.initializers.normal(0.01)  # noqa: RUF009
    frozen: bool = False  # it keeps its optimizer's state

    def __post_init__(self) -> None:
        if not (0 < self.rows <= MOST_ROWS and self.width > 0):
            raise ValueError(
                f"a table of {self.rows} rows by {self.width}: it should have from 1 to "
                f"{MOST_ROWS:,} rows, and a width of 1 or more"
            )

    @property
    def stored_rows(self) -> int:
        """A few more, so that any usual number of devices divides them. No id reaches those."""
        unit = 3 * min(4096, max(16, 1 << (self.rows // 200).bit_length()))
        return -(-self.rows // unit) * unit


class ShardedTable(nnx.Module):
    """The weights of its bags are their features' shares: a bag's activation is a plain sum."""

    def __init__(self, table: Table, axes: Sequence[str] | None, key: jax.Array) -> None:
        self.table, self.wanted_axes = table, None if axes is None else tuple(axes)

        def make(key: jax.Array) -> Any:
            weight = table.initializer(key, (table.rows, table.width), jnp.float32)
            weight = jnp.pad(weight, [(0, table.stored_rows - table.rows), (0, 0)])
            return weight, table.optimizer.init(*weight.shape)

        planner = placement.dividing_axes(table.stored_rows, axes)
        weight, accumulators = placement.made_in_shards(make, planner, key)
        self.weight = TableState(weight)
        self.accumulators = nnx.data({n: TableState(array) for n, array in accumulators.items()})
        self.steps = TableState(jnp.zeros((), jnp.int32))

    def lookup(self, bags: Sequence[Bag]) -> list[jax.Array]:
        exchange = self._exchange()

        def on_device(_: None, split: Any) -> list[jax.Array]:
            shard, bags = split
            rows = exchange.fetch(shard, _flat_ids(bags))
            ends = itertools.accumulate((bag.ids.size for bag in bags), initial=0)
            return [
                _combined(rows[start:end], bag.weights)
                for bag, (start, end) in zip(bags, itertools.pairwise(ends), strict=True)
            ]

        split = self.weight.get_value(), _spread(bags, exchange.axes)
        found = placement.on_each_device(on_device, exchange.axes, None, split)
        return [
            placement.with_rows(activations, len(bag.ids), placement.axes_of(bag.ids))
            for bag, activations in zip(bags, found, strict=True)
        ]

    def update(self, bags: Sequence[Bag], gradients: Sequence[jax.Array], scale: Any) -> None:
        exchange, optimizer = self._exchange(), self.table.optimizer

        def on_device(shared: Any, split: Any) -> Any:
            (step, rate), (state, bags, gradients) = shared, split

            def descend(state: Any, rows: jax.Array, sums: jax.Array) -> Any:
                accumulators, direction = optimizer.direction(state[1], rows, sums, step)
                return add(state[0], rows, -rate * direction), accumulators

            return exchange.deliver(descend, state, _flat_ids(bags), _by_id(bags, gradients))

        steps, variables = self.steps.get_value(), self.accumulators
        state = self.weight.get_value(), {n: v.get_value() for n, v in variables.items()}
        shared = steps + 1, jnp.float32(optimizer.lr * scale)
        split = state, _spread(bags, exchange.axes), _spread(gradients, exchange.axes)
        weight, accumulators = placement.on_each_device(on_device, exchange.axes, shared, split)
        self.weight.set_value(weight)
        for name, array in accumulators.items():
            variables[name].set_value(array)
        self.steps.set_value(steps + jnp.array([_is_used(bag).any() for bag in bags]).any())

    def squared_norm(self, bags: Sequence[Bag], gradients: Sequence[jax.Array]) -> jax.Array:
        """Of the table's gradient. It reads no row."""
        exchange = self._exchange()

        def on_device(_: None, split: Any) -> jax.Array:
            def count(total: jax.Array, rows: jax.Array, sums: jax.Array) -> jax.Array:
                return total + jnp.sum(sums**2)

            return exchange.deliver(count, jnp.zeros(1), _flat_ids(split[0]), _by_id(*split))

        split = _spread(bags, exchange.axes), _spread(gradients, exchange.axes)
        return placement.on_each_device(on_device, exchange.axes, None, split).sum()

    def _exchange(self) -> Exchange:
        weight = self.weight.get_value()
        if placement.is_explicit():
            axes = placement.axes_of(weight)
        else:
            axes = placement.dividing_axes(len(weight), self.wanted_axes)
        return Exchange(axes, len(weight) // placement.devices_along(axes))


def _spread(batch: Sequence[Any], axes: Axes) -> list[Any]:
    devices = placement.devices_along(axes)
    return jax.tree.map(
        lambda array: placement.with_rows(array, -(-len(array) // devices) * devices, axes),
        [*batch],
    )


def _is_used(bag: Bag) -> jax.Array:
    return (bag.weights != 0) & ~jnp.isnan(bag.weights)


def _flat_ids(bags: Sequence[Bag]) -> jax.Array:
    return _joined([jnp.where(_is_used(bag), bag.ids, NO_ROW).ravel() for bag in bags], NO_ROW)


def _by_id(bags: Sequence[Bag], gradients: Sequence[jax.Array]) -> jax.Array:
    spread = (b.weights[..., None] * g[..., None, :] for b, g in zip(bags, gradients, strict=True))
    return _joined([part.reshape(-1, part.shape[-1]) for part in spread], 0)


def _joined(parts: list[jax.Array], filler: Any) -> jax.Array:
    count = sum(map(len, parts))
    rest = jnp.full((in_lanes(count) - count, *parts[0].shape[1:]), filler, parts[0].dtype)
    return jnp.concatenate([*parts, rest])


def _combined(rows: jax.Array, shares: jax.Array) -> jax.Array:
    rows, shares = rows.reshape(*shares.shape, rows.shape[-1]), shares[..., None]
    return jnp.where(shares == 0, 0, shares * rows).sum(-2)
