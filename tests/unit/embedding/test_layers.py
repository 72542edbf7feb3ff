"""The Flax layers, as people use them outside Shoal's loop."""

from contextlib import nullcontext

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import AxisType

from shoal_trainers.embedding import (
    MUTABLE,
    SGD,
    Adagrad,
    Bag,
    Feature,
    PipelinedSparseCoreEmbed,
    RowwiseAdam,
    SparseCoreEmbed,
    Table,
    TableState,
)
from support.embedding_reference import PlainEmbed, PlainTable
from support.tiers import extended, long

ROWS = 900
TABLES = {"items": Table(ROWS, 3, RowwiseAdam(0.1))}
FEATURES = {
    "one": Feature("items"),
    "sequence": Feature("items", padding_id=5),
    "bags": Feature("items", "sqrtn"),
}
WORDS = {"words": Table(20, 2, SGD(0.5))}, {"word": Feature("words")}


def batches(count, size=26):
    """Most ids are in the first shard, which therefore needs several rounds."""
    random = np.random.default_rng(0)

    def ids(*shape):
        low, anywhere = (random.integers(-1, top, (size, *shape)) for top in (100, ROWS))
        return np.where(random.random(low.shape) < 0.9, low, anywhere)

    bags = (Bag(ids(2, 12), random.integers(4, size=(size, 2, 12)) / 2) for _ in range(count))
    return [{"one": ids(), "sequence": ids(7), "bags": bag} for bag in bags]


def plainly(batch):
    sequence = np.where(batch["sequence"] == 5, -1, batch["sequence"])
    singles = {"one": batch["one"][..., None], "sequence": sequence[..., None]}
    return {name: (ids, np.ones(ids.shape)) for name, ids in singles.items()} | {
        "bags": batch["bags"]
    }


def mesh_of(kind, *shape):
    names, devices = "ab"[: len(shape)], jax.devices()[: np.prod(shape)]
    return jax.set_mesh(jax.make_mesh(shape, tuple(names), (kind,) * len(shape), devices=devices))


@pytest.mark.parametrize(
    ("layer", "mesh", "shards"),
    [
        (PipelinedSparseCoreEmbed, None, 1),
        long(PipelinedSparseCoreEmbed, (AxisType.Explicit, 4, 2), 8),
        long(PipelinedSparseCoreEmbed, (AxisType.Auto, 6), 6),
        extended(SparseCoreEmbed, (AxisType.Explicit, 5, 3), 3),
    ],
)
def test_ids_sequences_and_bags_on_any_mesh_train_as_a_plain_loop(layer, mesh, shards):
    @nnx.jit
    def step(embed, ids, upcoming):
        gradients = jax.tree.map(jnp.cos, embed(ids, upcoming))
        embed.update(ids, gradients)
        return embed.gradient_norm(ids, gradients)

    given = batches(5)
    first = SparseCoreEmbed(TABLES, FEATURES, rngs=nnx.Rngs(0)).tables["items"].weight[...]
    plain = PlainTable(first, "rowwise_adam")
    features = {name: ("items", feature.combiner or "sum") for name, feature in FEATURES.items()}
    reference = PlainEmbed({"items": plain}, features, layer is PipelinedSparseCoreEmbed)
    loop = reference.train([*map(plainly, given)], lambda _, a: jax.tree.map(np.cos, a), [0.1] * 5)

    with mesh_of(*mesh) if mesh else nullcontext():
        embed = layer(TABLES, FEATURES, rngs=nnx.Rngs(0))
        table = embed.tables["items"]
        nnx.jit(layer.start)(embed, given[0])
        for ids, upcoming, _ in zip(given[:-1], given[1:], loop, strict=False):
            assert step(embed, ids, upcoming) ** 2 == pytest.approx(reference.squared_norm, 1e-4)
            np.testing.assert_allclose(table.weight[...], plain.weight, atol=2e-5)
            assert table.steps[...] == plain.steps
        for name, array in table.accumulators.items():
            np.testing.assert_allclose(array[...], plain.accumulators[name], 1e-4, 1e-5)
        for array in (table.weight[...], table.accumulators["nu"][...]):
            assert len(array.addressable_shards[0].data) * shards == len(first)


@pytest.mark.parametrize(
    ("sparse", "dense"), [(SGD(0.3), optax.sgd(0.3)), (Adagrad(0.3), optax.adagrad(0.3))]
)
def test_unpipelined_is_ordinary_dense_training(sparse, dense):
    def loss(activations):
        return jnp.sum(jnp.sin(activations["word"] + 1) ** 2)

    @nnx.jit
    def step(embed, ids):
        embed.update(ids, jax.grad(loss)(embed(ids)))

    embed = SparseCoreEmbed({"words": Table(20, 2, sparse)}, WORDS[1], rngs=nnx.Rngs(0))
    weight = embed.tables["words"].weight[...]
    state = dense.init(weight)
    for ids in np.random.default_rng(0).integers(20, size=(6, 5, 3)):
        step(embed, {"word": ids})
        gradient = jax.grad(lambda table, ids=ids: loss({"word": table[ids]}))(weight)
        change, state = dense.update(gradient, state)
        weight += change
        np.testing.assert_allclose(embed.tables["words"].weight[...], weight, atol=1e-6)


def test_a_pipeline_fills_itself_and_works_from_linen():
    class Model(nn.Module):
        def setup(self):
            self.embed = nnx.bridge.to_linen(PipelinedSparseCoreEmbed, *WORDS)

        def __call__(self, ids, upcoming):
            return self.embed(ids, upcoming)

        def update(self, ids, gradients):
            self.embed.update(ids, gradients)

    @jax.jit
    def step(variables):
        activations, changed = model.apply(variables, ids, ids, mutable=MUTABLE)
        gradients = {"word": jnp.ones((1, 2))}
        _, changed = model.apply(changed, ids, gradients, method="update", mutable=MUTABLE)
        return changed, activations["word"][0]

    model, ids, seen = Model(), {"word": np.array([3])}, []
    variables = jax.jit(model.init)(jax.random.key(0), ids, ids)
    assert variables.keys() == set(MUTABLE)
    for _ in range(4):
        variables, activations = step(variables)
        seen.append(activations)
    np.testing.assert_allclose((np.array(seen) - seen[0])[:, 0], [0, 0, -0.5, -1], atol=1e-6)


def test_padding_and_skipped_steps_change_nothing_and_misuse_is_nan():
    @nnx.jit
    def step(embed, ids, upcoming, skip):
        activations = embed(ids := {"word": ids}, {"word": upcoming})
        embed.update(ids, {"word": jnp.full((2, 2), jnp.nan)}, skip=skip)
        embed.drain()
        return activations["word"]

    tables = {"words": Table(20, 2, RowwiseAdam())}
    embed = PipelinedSparseCoreEmbed(tables, WORDS[1], rngs=nnx.Rngs(0))
    nnx.jit(type(embed).start)(embed, {"word": np.array([-1, 20])})
    before = jax.tree.map(np.array, nnx.state(embed, TableState))
    padded, past_the_table = step(embed, np.array([-1, 20]), np.array([1, 2]), False)
    announced, other = step(embed, np.array([1, 3]), np.array([1, 2]), True)
    assert not padded.any()
    assert np.isnan([past_the_table, other]).all()
    assert (announced == embed.tables["words"].weight[1]).all()
    jax.tree.map(np.testing.assert_array_equal, before, nnx.state(embed, TableState))


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda e: e({"word": [1, 2**40]}), "has the id 1099511627776, and table 'words' has 20"),
        (lambda e: e({"word": [1.5]}), "takes integers"),
        (lambda e: e({"wrd": [1]}), r"the keys \['word'\], not \['wrd'\]"),
        (lambda e: e({"word": Bag([1], [1, 2])}), "weights of"),
        (lambda e: e.update({"word": [1]}, {"word": jnp.ones(2)}), r"shape \(1, 2\)"),
        (lambda _: Feature("words", "max"), "should be sum, mean, sqrtn"),
        (lambda _: Table(0, 4), "from 1 to"),
        (lambda _: SparseCoreEmbed({}, WORDS[1], rngs=nnx.Rngs(0)), "names the table 'words'"),
        (lambda _: SparseCoreEmbed(*WORDS, rngs=nnx.Rngs(0), axes=["x"]), "not in the current"),
    ],
)
def test_mistakes_are_named(use, message):
    with pytest.raises(ValueError, match=message):
        use(SparseCoreEmbed(*WORDS, rngs=nnx.Rngs(0)))
