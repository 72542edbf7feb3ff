"""The two embedding layers. A training step with either one is:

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
    """Embedding tables with their own sparse optimizers. Each lookup sees every earlier update.

    Rows are sharded over `axes` of the current mesh, by default over all that divide them.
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
        """Returns a step's activations. A pipelined layer prefetches the `upcoming` ids."""
        return self.lookup(ids)

    def update(
        self, ids: Ids, gradients: Mapping[str, jax.Array], scale: Any = 1.0, skip: Any = False
    ) -> None:
        """Applies the activations' gradients, unless `skip`. `scale` multiplies each table's lr."""
        self._apply(*self._trainable_gradients(ids, gradients, skip), scale)

    def start(self, ids: Ids) -> None:
        """Optionally fills the pipeline for the first `ids`, which fixes its state's shapes."""

    def drain(self) -> None:
        """Applies the update that is still pending in the pipeline."""

    def lookup(self, ids: Ids) -> Arrays:
        """Returns activations for evaluation. It changes nothing, and ignores a pending update."""
        return self._lookup_bags(self._bags(ids))

    def gradient_norm(self, ids: Ids, gradients: Mapping[str, jax.Array]) -> jax.Array:
        """Returns the norm of the trained tables' gradients, at the cost of another all-to-all."""
        bags, gradients = self._trainable_gradients(ids, gradients, False)
        squares = (
            table.squared_norm(table_bags, [gradients[name] for name in names])
            for table, names, table_bags in self._by_table(bags)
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

    def _trainable_gradients(
        self, ids: Ids, gradients: Mapping[str, jax.Array], skip: Any
    ) -> tuple[_Bags, Arrays]:
        """Returns the bags and gradients of the features whose tables are not frozen."""
        bags, trained, given = {}, {}, self._bags(ids)
        for name, feature in self.features:
            if (table := self.tables[feature.table].table).frozen:
                continue
            shape = (*given[name].ids.shape[:-1], table.width)
            if name not in gradients or gradients[name].shape != shape:
                raise ValueError(f"feature {name!r} needs gradients of shape {shape}")
            bags[name] = Bag(given[name].ids, jnp.where(skip, 0, given[name].weights))
            trained[name] = jnp.where(skip, 0, gradients[name].astype(jnp.float32))
        return bags, trained

    def _lookup_bags(self, bags: _Bags) -> Arrays:
        found: Arrays = {}
        for table, names, table_bags in self._by_table(bags):
            found.update(zip(names, table.lookup(table_bags), strict=True))
        return found

    def _apply(self, bags: _Bags, gradients: Arrays, scale: Any) -> None:
        for table, names, table_bags in self._by_table(bags):
            table.update(table_bags, [gradients[name] for name in names], scale)

    def _by_table(self, bags: _Bags) -> Iterator[tuple[ShardedTable, list[str], list[Bag]]]:
        for table_name, table in self.tables.items():
            if users := {n: f for n, f in self.features if f.table == table_name and n in bags}:
                weighted = [
                    Bag(bags[n].ids, f.combiner_weights(bags[n].weights)) for n, f in users.items()
                ]
                yield table, list(users), weighted


class PipelinedSparseCoreEmbed(SparseCoreEmbed):
    """Pipelines lookups and updates, so that a step's dense work never waits for a table.

    Batch i sees the updates through batch i-2. A call applies the previous step's update and
    prefetches `upcoming`. It returns the activations that the previous step prefetched, with NaN
    wherever `ids` differ from that step's `upcoming`.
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
        self.activations, self.gradients = _Buffer([*features]), _Buffer([*features])
        self.scale = PipelineState(jnp.zeros((), jnp.float32))

    def __call__(self, ids: Ids, upcoming: Ids | None = None) -> Arrays:
        self.drain()
        bags, (stored, activations) = self._bags(ids), self.activations.pop()
        if stored:
            activations = {
                n: _where_ids_match(stored[n], bags[n], activations[n], jnp.nan) for n in bags
            }
        else:
            activations = self._lookup_bags(bags)
        if upcoming is not None:
            self.activations.put(ahead := self._bags(upcoming), self._lookup_bags(ahead))
        return activations

    def update(
        self, ids: Ids, gradients: Mapping[str, jax.Array], scale: Any = 1.0, skip: Any = False
    ) -> None:
        self.drain()
        self.gradients.put(*self._trainable_gradients(ids, gradients, skip))
        self.scale.set_value(jnp.asarray(scale, jnp.float32))

    def start(self, ids: Ids) -> None:
        """Fills the pipeline. After a restore, it redoes only the lookups whose ids changed."""
        bags, (stored, prefetched) = self._bags(ids), self.activations.pop()
        found = self._lookup_bags(bags)
        if stored:
            found = {
                name: _where_ids_match(stored[name], bags[name], prefetched[name], found[name])
                for name in bags
            }
        self.activations.put(bags, found)
        if not self.gradients.filled_features():
            self.gradients.put(*self._trainable_gradients(ids, found, skip=True))

    def drain(self) -> None:
        self._apply(*self.gradients.pop(), self.scale.get_value())


class _Buffer(nnx.Module):
    """Holds one batch's bags with their activations or gradients, or else arrays of size 0."""

    def __init__(self, features: Sequence[str]) -> None:
        self.ids, self.weights, self.values = (
            nnx.data({name: PipelineState(jnp.zeros(0)) for name in features}) for _ in range(3)
        )

    def filled_features(self) -> list[str]:
        return [name for name, ids in self.ids.items() if ids.get_value().size]

    def put(self, bags: _Bags, values: Arrays) -> None:
        for name, bag in bags.items():
            self.ids[name].set_value(bag.ids)
            self.weights[name].set_value(bag.weights)
            self.values[name].set_value(values[name])

    def pop(self) -> tuple[_Bags, Arrays]:
        names, empty = self.filled_features(), jnp.zeros(0)
        bags = {n: Bag(self.ids[n].get_value(), self.weights[n].get_value()) for n in names}
        values = {name: self.values[name].get_value() for name in names}
        self.put(dict.fromkeys(names, Bag(empty, empty)), dict.fromkeys(names, empty))
        return bags, values


def _where_ids_match(stored: Bag, given: Bag, activations: jax.Array, otherwise: Any) -> jax.Array:
    if stored.ids.shape != given.ids.shape:
        raise ValueError(
            f"these ids have the shape {given.ids.shape}, but those that the last step gave as "
            f"upcoming have {stored.ids.shape}"
        )
    same = (stored.ids == given.ids) & (stored.weights == given.weights)
    return jnp.where(same.all(-1, keepdims=True), activations, otherwise)
