"""Routed and shared experts."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from shoal_trainers.lm.config import DeepseekConfig, ModelConfig
from shoal_trainers.lm.kernels.gmm.permute import Product
from shoal_trainers.lm.model.context import Context, Readings
from shoal_trainers.lm.model.layers import FeedForward, FeedForwardTeam, Matrix
from shoal_trainers.lm.model.router import Router, SigmoidRouter
from shoal_trainers.lm.parallel.expert.dispatch import through_experts
from shoal_trainers.lm.parallel.expert.rounds import Experts


class MixtureOfExperts(nnx.Module):
    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        deepseek = config if isinstance(config, DeepseekConfig) else None
        self.gate = SigmoidRouter(deepseek, rngs) if deepseek else Router(config, rngs)
        self.experts = RoutedExperts(config, rngs)
        shared_width = deepseek.n_shared_experts * config.moe_intermediate_size if deepseek else 0
        self.shared_experts = FeedForward(shared_width, config, rngs) if shared_width else None

    def __call__(self, x: jax.Array, context: Context) -> tuple[jax.Array, Readings]:
        choices, gates, readings = self.gate(x, context)
        y = self.experts(x, choices, gates, context)
        return y + self.shared_experts(x, context.devices) if self.shared_experts else y, readings


class RoutedExperts(nnx.Module):
    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        count, width = config.experts, config.moe_intermediate_size
        self.gate_proj = Matrix((count, width, config.hidden_size), config, rngs)
        self.up_proj = Matrix((count, width, config.hidden_size), config, rngs)
        self.down_proj = Matrix((count, config.hidden_size, width), config, rngs)

    def __call__(
        self, x: jax.Array, choices: jax.Array, gates: jax.Array, context: Context
    ) -> jax.Array:
        # An axis that spreads the experts does not split their matrices too.
        devices, holders = context.devices, context.devices.experts
        team = FeedForwardTeam(devices.tensor.without(holders), devices.transpose.without(holders))

        def expert(product: Product, matrices: Any, rows: jax.Array, gates: jax.Array) -> jax.Array:
            gate_and_up, down = matrices
            gate, up = jnp.split(product(rows, gate_and_up), 2, 1)
            # Weighted here, so that the backward pass needs no expert's output.
            return product(team.hidden(gate, up, gates[:, None]), down)

        gate, up, down = (m.weight[...] for m in (self.gate_proj, self.up_proj, self.down_proj))
        matrices = jnp.concatenate([gate, up], 1), down
        compute = partial(context.kernels.experts, expert)
        experts = Experts(compute, len(down), holders, devices.slice)
        x, choices, gates = team.inputs(x), team.beside_inputs(choices), team.beside_inputs(gates)
        flat = (array.reshape(-1, array.shape[-1]) for array in (x, choices, gates))
        y = through_experts(context.kernels.dispatch, experts, matrices, *flat)
        return team.outputs(y.reshape(x.shape))
