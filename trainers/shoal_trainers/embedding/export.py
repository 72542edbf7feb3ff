"""Writes the weights as safetensors, with the pipeline's pending update applied to the copy."""

import json
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx

from shoal.checkpoint.reader import StoredArray, StoredModel
from shoal.checkpoint.safetensors import SHARD_BYTES, Pending, write_shards
from shoal_trainers.embedding.config import ModelConfig, TableConfig
from shoal_trainers.embedding.layers.embed import SparseCoreEmbed
from shoal_trainers.embedding.layers.features import Bag
from shoal_trainers.embedding.layers.state import TableState
from shoal_trainers.embedding.layers.table import Table
from shoal_trainers.embedding.network import table_path
from shoal_trainers.embedding.task import Task

FORMAT = 1
BLOCK_BYTES = 64 << 20
Stored = Mapping[str, StoredArray]


def export(config: ModelConfig, task: Task, stored: StoredModel, folder: Path, dtype: str) -> None:
    model, carry, kind = stored.arrays(), stored.arrays("carry"), jnp.dtype(dtype)

    def drained(table: TableConfig) -> Iterator[np.ndarray]:
        rows, values = _updated_rows(config, task, table, model, carry)
        for start, block in _blocks(model[table_path(table.name)], table.rows):
            inside = (start <= rows) & (rows < start + len(block))
            block[rows[inside] - start] = values[inside]
            yield block

    tensors = [
        Pending(table_path(t.name), (t.rows, t.width), kind, partial(drained, t))
        for t in task.tables
    ] + [
        Pending(path, array.shape, kind, partial(map, array.read, [...]))
        for path, array in model.items()
        if path.startswith("dense.")
    ]
    write_shards(folder, tensors, SHARD_BYTES)
    settings = {"model_type": "shoal_embedding", "format": FORMAT} | config.model_dump(mode="json")
    (folder / "config.json").write_text(json.dumps(settings, indent=2) + "\n")


def _updated_rows(
    config: ModelConfig, task: Task, table: TableConfig, model: Stored, carry: Stored
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the rows that the pending update changes, and their values after it.

    The update runs on a small table of only those rows, so the whole one is never in memory.
    """

    def pending(part: str) -> dict[str, Any]:
        paths = {n: f"pipeline.embed.gradients.{part}.{n}" for n in features}
        return {name: carry[path].read() for name, path in paths.items() if path in carry}

    features = {name: f for name, f in task.features.items() if f.table == table.name}
    if not (ids := pending("ids")):
        return np.zeros(0, int), np.zeros((0, table.width))
    rows = np.unique(np.concatenate([array.ravel() for array in ids.values()]).clip(0))
    small = Table(len(rows), table.width, config.table_optimizer.at_unit_lr())
    layer = SparseCoreEmbed({table.name: small}, features, rngs=nnx.Rngs(0))
    for path, variable in nnx.to_flat_state(nnx.state(layer, TableState)):
        array = model[".".join(map(str, ("embed", *path)))]
        if array.shape:
            variable.set_value(variable.get_value().at[: len(rows)].set(_rows_of(array, rows)))
        else:
            variable.set_value(jnp.asarray(array.read()))

    bags = {}
    for name, weights in pending("weights").items():
        bag = Bag(np.searchsorted(rows, ids[name]), weights)
        bags[name] = bag if features[name].combiner else Bag(*(part[..., 0] for part in bag))
    layer.update(bags, pending("values"), carry["pipeline.embed.scale"].read())
    return rows, np.asarray(layer.tables[table.name].weight.get_value())[: len(rows)]


def _rows_of(array: StoredArray, rows: np.ndarray) -> np.ndarray:
    blocks = _blocks(array, rows[-1] + 1)
    return np.concatenate([b[rows[(at <= rows) & (rows < at + len(b))] - at] for at, b in blocks])


def _blocks(array: StoredArray, rows: int) -> Iterator[tuple[int, np.ndarray]]:
    stride = max(1, BLOCK_BYTES // 4 // int(np.prod(array.shape[1:])))
    for start in range(0, rows, stride):
        yield start, array.read(slice(start, min(rows, start + stride)))
