"""Runs a stack of like layers as a scan or a pipeline, with FSDP all-gathers and remat."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import jax
import numpy as np
from flax import nnx

from shoal.job.memory import MemoryPolicy
from shoal.kit.nnx_state import dotted
from shoal_trainers.lm.architecture import Stack, equal_runs
from shoal_trainers.lm.model.context import Aux, Context
from shoal_trainers.lm.model.pipeline import gpipe
from shoal_trainers.lm.parallel.sharding import WeightSharding
from shoal_trainers.lm.remat import checkpoint_name, remat

_Module = TypeVar("_Module", bound=nnx.Module)


@dataclass(frozen=True)
class Runner:
    """Runs the decoder's modules, which hold weight shards, as a training stage has set them up.

    Each `name` is the module's dotted path in the model.
    """

    sharding: WeightSharding
    memory: MemoryPolicy
    trained_layers: Mapping[str, np.ndarray]  # by path, a mask of the layers in which it trains

    def gathered(self, name: str, module: _Module) -> _Module:
        """Returns a copy of the module with its weights all-gathered."""
        return _map_weights(self.sharding.all_gather, name, module)

    def run_stack(
        self, name: str, blocks: nnx.Module, stack: Stack, x: jax.Array, context: Context
    ) -> tuple[jax.Array, list[Aux]]:
        """Returns the last layer's output, and each scan's aux outputs, [layer, batch, ...]."""

        def layer(context: Context, x: jax.Array, block: Any) -> tuple[jax.Array, Aux]:
            def gather_and_run(x: jax.Array, block: Any, context: Context) -> Any:
                return self.gathered(name, block)(checkpoint_name(x, "input"), context)

            return remat(gather_and_run, self.memory)(x, block, context)

        pipeline = context.groups.pipeline
        if stack.pipelined and pipeline.size > 1:
            local = _map_weights(
                partial(self.sharding.local_layers, pipeline=pipeline), name, blocks
            )
            x, aux = gpipe(layer, local, len(stack.layers), x, context)
            return x, [aux]
        all_aux = []
        for part in self._split_by_freezing(name, blocks):
            x, aux = jax.lax.scan(partial(layer, context), x, part)
            all_aux.append(aux)
        return x, all_aux

    def _split_by_freezing(self, name: str, blocks: _Module) -> Iterator[_Module]:
        """Cuts a stack where the trained weights change, so frozen layers compute no gradient."""
        masks = {p: mask for p, mask in self.trained_layers.items() if p.startswith(f"{name}.")}

        def cut(layers: range, path: str, array: jax.Array) -> jax.Array:
            part = array[layers.start : layers.stop]
            trains = path in masks and masks[path][layers.start]
            return part if trains else jax.lax.stop_gradient(part)

        if not masks:
            yield blocks
            return
        for layers in equal_runs(list(zip(*masks.values(), strict=True))):
            yield _map_weights(partial(cut, layers), name, blocks)


def _map_weights(
    function: Callable[[str, jax.Array], jax.Array], name: str, module: _Module
) -> _Module:
    """Returns a copy of the module in which each array is replaced by `function(path, array)`."""
    graph, state = nnx.split(module)
    state = nnx.map_state(lambda path, v: v.replace(function(dotted(name, *path), v[...])), state)
    return nnx.merge(graph, state)
