"""Times a step of the embedding layers at two table sizes, against `nnx.Embed` with Optax."""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from shoal_trainers.embedding import (
    Adagrad,
    Feature,
    PipelinedSparseCoreEmbed,
    SparseCoreEmbed,
    Table,
)

BATCH, FIELDS, WIDTH, HIDDEN, LR = 1024, 16, 16, 256, 0.05
SMALL, LARGE = 100_000, 10_000_000
Step = Callable[[jax.Array, jax.Array], None]


class Model(nnx.Module):
    def __init__(self, embed: Any) -> None:
        rngs = nnx.Rngs(1)
        self.embed = embed
        self.dense = nnx.Sequential(
            nnx.Linear(FIELDS * WIDTH, HIDDEN, rngs=rngs),
            jax.nn.relu,
            nnx.Linear(HIDDEN, 1, rngs=rngs),
        )
        self.optimizer = nnx.Optimizer(self.dense, optax.adagrad(LR), wrt=nnx.Param)


def loss(dense: nnx.Module, activations: jax.Array, ids: jax.Array) -> jax.Array:
    logits = dense(activations.reshape(BATCH, -1))[:, 0]
    return optax.sigmoid_binary_cross_entropy(logits, ids[:, 0] % 2).mean()


def in_place(train: Callable[..., None], *modules: Any) -> Step:
    graph, state = nnx.split(modules)

    @partial(jax.jit, donate_argnums=0)
    def compiled(state: Any, *ids: jax.Array) -> Any:
        train(*(merged := nnx.merge(graph, state)), *ids)
        return nnx.state(merged)

    def step(*ids: jax.Array) -> None:
        nonlocal state
        state = jax.block_until_ready(compiled(state, *ids))

    return step


def sparse(layer: type[SparseCoreEmbed], rows: int, first: jax.Array) -> Step:
    def train(model: Model, ids: jax.Array, upcoming: jax.Array) -> None:
        activations = model.embed({"ids": ids}, {"ids": upcoming})["ids"]
        dense, by_id = nnx.grad(loss, argnums=(0, 1))(model.dense, activations, ids)
        model.optimizer.update(model.dense, dense)
        model.embed.update({"ids": ids}, {"ids": by_id})

    tables = {"table": Table(rows, WIDTH, Adagrad(LR))}
    embed = layer(tables, {"ids": Feature("table")}, rngs=nnx.Rngs(0))
    embed.start({"ids": first})
    return in_place(train, Model(jax.tree.map(jnp.copy, embed)))


def plain(rows: int, first: jax.Array) -> Step:
    def train(model: Model, optimizer: nnx.Optimizer[Any], ids: jax.Array, _: jax.Array) -> None:
        whole = nnx.grad(lambda dense, embed: loss(dense, embed(ids), ids), argnums=(0, 1))
        dense, table = whole(model.dense, model.embed)
        model.optimizer.update(model.dense, dense)
        optimizer.update(model.embed, table)

    model = Model(nnx.Embed(rows, WIDTH, rngs=nnx.Rngs(0)))
    return in_place(train, model, nnx.Optimizer(model.embed, optax.adagrad(LR), wrt=nnx.Param))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=10, help="in each, every case takes 10 steps")
    rounds, random = parser.parse_args().rounds, np.random.default_rng(0)
    kinds = {
        "pipelined": partial(sparse, PipelinedSparseCoreEmbed),
        "unpipelined": partial(sparse, SparseCoreEmbed),
        "nnx.Embed": plain,
    }
    # Uniform ids are the worst case: on the large table nearly every row misses the caches.
    ids = {
        rows: [*map(jnp.asarray, random.integers(rows, size=(10 * rounds + 1, BATCH, FIELDS)))]
        for rows in (SMALL, LARGE)
    }
    steps = {(name, rows): kinds[name](rows, ids[rows][0]) for name in kinds for rows in ids}
    times: dict[tuple[str, int], list[float]] = {case: [] for case in steps}
    for start in range(0, 10 * rounds, 10):  # interleaved, since the machine's speed drifts
        for (name, rows), step in steps.items():
            for n in range(start, start + 10):
                began = time.perf_counter()
                step(*ids[rows][n : n + 2])
                times[name, rows].append(1e3 * (time.perf_counter() - began))

    ms = {case: statistics.median(values) for case, values in times.items()}
    print(f"{'ms a step':12}{SMALL:12,}{LARGE:12,}{'large/small':>13}{'nnx.Embed/this':>16}")
    for name in kinds:
        small, large = ms[name, SMALL], ms[name, LARGE]
        ratios = f"{large / small:13.2f}{ms['nnx.Embed', LARGE] / large:16.1f}"
        print(f"{name:12}{small:12.2f}{large:12.2f}{ratios}")


if __name__ == "__main__":
    main()
