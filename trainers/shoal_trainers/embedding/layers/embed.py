"""The two embedding layers. A step with either is:

activations = embed(ids, upcoming_ids)
gradients = ...  # of the loss, with respect to the activations
embed.update(ids, gradients)
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from shoal_trainers.embedding.layers.features import Bag, Feature
from shoal_trainers.embedding.layers.state import PipelineState
from shoal_trainers.embedding.layers.table import ShardedTable, Table

Ids = Mapping[str, Any]  # by feature: an array of ids, or a `Bag`
Arrays = dict[str, jax.Array]  # by feature
_Bags = dict[str, Bag]


class SparseCoreEmbed(nnx.Module):
    """Tables that train themselves, row by row. Each lookup sees every update before it.

    Rows are split over `axes` of the current mesh, by default over all that divide them.
    """

    def __init__(
        self,
        tables: Mapping[str, Table],
        features: Mapping[str, Feature],
        *,
        rngs: nnx.Rngs,
        axes: Sequence[str] | None = None,
    ) -> None:
        for name, feature in features.items():
            if feature.table not in tables:
                raise ValueError(
                    f"feature {name!r} names the table {feature.table!r}; there are {[*tables]}"
                )
        self.features = nnx.static(tuple(sorted(features.items())))
        self.tables = nnx.data(
            {name: ShardedTable(tables[name], axes, rngs.params()) for name in sorted(tables)}
        )

    def __call__(self, ids: Ids, upcoming: Ids | None = None) -> Arrays:
        """A training step's activations. `upcoming` are the next step's ids, for a pipeline."""
        return self.lookup(ids)

    def update(
        self, ids: Ids, gradients: Mapping[str, jax.Array], scale: Any = 1.0, skip: Any = False
    ) -> None:
        """`scale` multiplies the tables' learning rates. With `skip`, nothing changes."""
        self._apply(*self._to_apply(ids, gradients, skip), scale)

    def start(self, ids: Ids) -> None:
        """Optional: gives a pipeline's state its final shapes, before a loop begins with `ids`."""

    def drain(self) -> None:
        """Applies the update that a pipeline still holds."""

    def lookup(self, ids: Ids) -> Arrays:
        """In the tables as they are, changing nothing: for evaluation."""
        return self._look_up(self._bags(ids))

    def gradient_norm(self, ids: Ids, gradients: Mapping[str, jax.Array]) -> jax.Array:
        """Of the trained tables' gradients. It costs another exchange between the devices."""
        bags, gradients = self._to_apply(ids, gradients, False)
        squares = (
            table.squared_norm(theirs, [gradients[name] for name in names])
            for table, names, theirs in self._by_table(bags)
        )
        return jnp.sqrt(sum(squares, jnp.float32(0)))

    def _bags(self, ids: Ids) -> _Bags:
        names = [name for name, _ in self.features]
        if not isinstance(ids, Mapping) or ids.keys() != set(names):
            given = sorted(ids) if isinstance(ids, Mapping) else type(ids).__name__
            raise ValueError(f"ids should be a dictionary with the keys {names}, not {given}")
        return {
            name: feature.as_bag(name, ids[name], self.tables[feature.table].table.rows)
            for name, feature in self.features
        }

    def _to_apply(
        self, ids: Ids, gradients: Mapping[str, jax.Array], skip: Any
    ) -> tuple[_Bags, Arrays]:
        """For the features whose tables train."""
        bags, kept, given = {}, {}, self._bags(ids)
        for name, feature in self.features:
            if (table := self.tables[feature.table].table).frozen:
                continue
            shape = (*given[name].ids.shape[:-1], table.width)
            if name not in gradients or gradients[name].shape != shape:
                raise ValueError(f"feature {name!r} needs gradients of shape {shape}")
            bags[name] = Bag(given[name].ids, jnp.where(skip, 0, given[name].weights))
            kept[name] = jnp.where(skip, 0, gradients[name].astype(jnp.float32))
        return bags, kept

    def _look_up(self, bags: _Bags) -> Arrays:
        found: Arrays = {}
        for table, names, theirs in self._by_table(bags):
            found.update(zip(names, table.lookup(theirs), strict=True))
        return found

    def _apply(self, bags: _Bags, gradients: Arrays, scale: Any) -> None:
        for table, names, theirs in self._by_table(bags):
            table.update(theirs, [gradients[name] for name in names], scale)

    def _by_table(self, bags: _Bags) -> Iterator[tuple[ShardedTable, list[str], list[Bag]]]:
        for table_name, table in self.tables.items():
            if users := {n: f for n, f in self.features if f.table == table_name and n in bags}:
                shared = [Bag(bags[n].ids, f.shares(bags[n].weights)) for n, f in users.items()]
                yield table, list(users), shared


class PipelinedSparseCoreEmbed(SparseCoreEmbed):
    """Batch i sees the updates through batch i-2, so a step's dense work waits for no table.

    A call applies the last step's update and looks up `upcoming`. What it returns was looked up a
    step ago, and is NaN where `ids` are not those that were `upcoming` then.
    """

    def __init__(
        self,
        tables: Mapping[str, Table],
        features: Mapping[str, Feature],
        *,
        rngs: nnx.Rngs,
        axes: Sequence[str] | None = None,
    ) -> None:
        super().__init__(tables, features, rngs=rngs, axes=axes)
        self.activations, self.gradients = _Slot([*features]), _Slot([*features])
        self.scale = PipelineState(jnp.zeros((), jnp.float32))

    def __call__(self, ids: Ids, upcoming: Ids | None = None) -> Arrays:
        self.drain()
        bags, (stored, activations) = self._bags(ids), self.activations.take()
        if stored:
            activations = {n: _if_same(stored[n], bags[n], activations[n], jnp.nan) for n in bags}
        else:
            activations = self._look_up(bags)
        if upcoming is not None:
            self.activations.put(ahead := self._bags(upcoming), self._look_up(ahead))
        return activations

    def update(
        self, ids: Ids, gradients: Mapping[str, jax.Array], scale: Any = 1.0, skip: Any = False
    ) -> None:
        self.drain()
        self.gradients.put(*self._to_apply(ids, gradients, skip))
        self.scale.set_value(jnp.asarray(scale, jnp.float32))

    def start(self, ids: Ids) -> None:
        """On a full pipeline, as after a restore, this replaces the lookups of other ids."""
        bags, (stored, kept) = self._bags(ids), self.activations.take()
        found = self._look_up(bags)
        if stored:
            found = {
                name: _if_same(stored[name], bags[name], kept[name], found[name]) for name in bags
            }
        self.activations.put(bags, found)
        if not self.gradients.held():
            self.gradients.put(*self._to_apply(ids, found, skip=True))

    def drain(self) -> None:
        self._apply(*self.gradients.take(), self.scale.get_value())


class _Slot(nnx.Module):
    """A batch's bags, with their activations or gradients. Empty, its arrays have no entries."""

    def __init__(self, features: Sequence[str]) -> None:
        self.ids, self.weights, self.values = (
            nnx.data({name: PipelineState(jnp.zeros(0)) for name in features}) for _ in range(3)
        )

    def held(self) -> list[str]:
        return [name for name, ids in self.ids.items() if ids.get_value().size]

    def put(self, bags: _Bags, values: Arrays) -> None:
        for name, bag in bags.items():
            self.ids[name].set_value(bag.ids)
            self.weights[name].set_value(bag.weights)
            self.values[name].set_value(values[name])

    def take(self) -> tuple[_Bags, Arrays]:
        names, nothing = self.held(), jnp.zeros(0)
        bags = {n: Bag(self.ids[n].get_value(), self.weights[n].get_value()) for n in names}
        values = {name: self.values[name].get_value() for name in names}
        self.put(dict.fromkeys(names, Bag(nothing, nothing)), dict.fromkeys(names, nothing))
        return bags, values


def _if_same(stored: Bag, given: Bag, activations: jax.Array, otherwise: Any) -> jax.Array:
    if stored.ids.shape != given.ids.shape:
        raise ValueError(
            f"these ids have the shape {given.ids.shape}, but those that the last step gave as "
            f"upcoming have {stored.ids.shape}"
        )
    same = (stored.ids == given.ids) & (stored.weights == given.weights)
    return jnp.where(same.all(-1, keepdims=True), activations, otherwise)
