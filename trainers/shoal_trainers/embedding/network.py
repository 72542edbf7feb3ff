"""The model: embedding tables, and an MLP over their concatenated activations."""

import itertools
from collections.abc import Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from shoal.kit.nnx_state import by_path, dotted
from shoal_trainers.embedding.config import ModelConfig
from shoal_trainers.embedding.layers.embed import PipelinedSparseCoreEmbed, SparseCoreEmbed
from shoal_trainers.embedding.layers.table import Table
from shoal_trainers.embedding.task import Task


class Network(nnx.Module):
    def __init__(
        self, config: ModelConfig, task: Task, frozen: Collection[str], rngs: nnx.Rngs
    ) -> None:
        optimizer = config.table_optimizer.at_unit_lr()
        initializer = jax.nn.initializers.normal(config.initializer_range)
        tables = {
            t.name: Table(t.rows, t.width, optimizer, initializer, t.name in frozen)
            for t in task.tables
        }
        layer = PipelinedSparseCoreEmbed if config.pipelined else SparseCoreEmbed
        self.embed = layer(tables, task.features, rngs=rngs)
        precision = "highest" if config.dtype == "float32" else None
        widths = itertools.pairwise((task.inputs, *config.hidden_sizes, task.outputs))
        self.dense = nnx.List(
            [
                nnx.Linear(*ends, dtype=config.dtype, precision=precision, rngs=rngs)
                for ends in widths
            ]
        )
        self.is_linear = config.activation == "none"

    def logits(self, activations: list[jax.Array], numeric: jax.Array | None) -> jax.Array:
        parts = [array.reshape(len(array), -1) for array in activations]
        if numeric is not None:  # counts and prices span many magnitudes
            parts.append(jnp.sign(numeric) * jnp.log1p(jnp.abs(numeric)))
        x = self.dense[0](jnp.concatenate(parts, -1))
        for layer in self.dense[1:]:
            x = layer(x if self.is_linear else jax.nn.relu(x))
        return x.astype(jnp.float32)


def arrays(network: Network, kinds: Any) -> dict[str, Any]:
    """Returns the variables of those kinds by dotted path, without empty pipeline buffers."""
    return {path: array for path, array in by_path(nnx.state(network, kinds)).items() if array.size}


def assemble(abstract: Network, given: Mapping[str, jax.Array]) -> Network:
    """Returns the network with the `given` arrays, and zeros for the rest."""

    def filled(path: Any, kind: nnx.Variable[Any]) -> nnx.Variable[Any]:
        blank, key = kind.get_value(), dotted(*path)
        return kind.replace(given[key] if key in given else jnp.zeros(blank.shape, blank.dtype))

    graph, state = nnx.split(abstract)
    return nnx.merge(graph, nnx.map_state(filled, state))


def table_path(name: str) -> str:
    return f"embed.tables.{name}.weight"
