"""Routed and shared experts."""

import jax
import jax.numpy as jnp
from flax import nnx

from shoal_trainers.moe.config import ModelConfig
from shoal_trainers.moe.context import Context, Readings
from shoal_trainers.moe.kernels.dispatch import through_experts
from shoal_trainers.moe.kernels.grouped_matmul import grouped_matmul
from shoal_trainers.moe.layers import FeedForward, Matrix
from shoal_trainers.moe.router import Router
from shoal_trainers.moe.sharding import EXPERT, P, by_row, on_each_device


class MixtureOfExperts(nnx.Module):
    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        self.gate = Router(config, rngs)
        self.experts = RoutedExperts(config, rngs)
        shared_width = config.n_shared_experts * config.moe_intermediate_size
        self.shared_experts = FeedForward(shared_width, config, rngs) if shared_width else None

    def __call__(self, x: jax.Array, context: Context) -> tuple[jax.Array, Readings]:
        choices, weights, readings = self.gate(x, context)
        y = self.experts(x, choices, weights)
        return y + self.shared_experts(x) if self.shared_experts else y, readings


class RoutedExperts(nnx.Module):
    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        count, width = config.n_routed_experts, config.moe_intermediate_size
        self.gate_proj = Matrix((count, width, config.hidden_size), config, rngs)
        self.up_proj = Matrix((count, width, config.hidden_size), config, rngs)
        self.down_proj = Matrix((count, config.hidden_size, width), config, rngs)

    def __call__(self, x: jax.Array, choices: jax.Array, weights: jax.Array) -> jax.Array:
        # Gathered over FSDP's axes only: tokens travel along the expert axis, weights never do.
        matrices = [
            jax.sharding.reshard(matrix.weight[...].astype(x.dtype), P(EXPERT))
            for matrix in (self.gate_proj, self.up_proj, self.down_proj)
        ]
        mix = on_each_device(_mix, in_specs=(by_row(), by_row(), by_row(), P(EXPERT)))
        return mix(x, choices, weights, matrices)


def _mix(
    x: jax.Array, choices: jax.Array, weights: jax.Array, matrices: list[jax.Array]
) -> jax.Array:
    gate, up, down = matrices

    def feed_forward(rows: jax.Array, sizes: jax.Array) -> jax.Array:
        hidden = jax.nn.silu(grouped_matmul(rows, gate, sizes)) * grouped_matmul(rows, up, sizes)
        return grouped_matmul(hidden, down, sizes)

    tokens, choices, weights = (a.reshape(-1, a.shape[-1]) for a in (x, choices, weights))
    outputs = through_experts(tokens, choices, feed_forward, len(gate), EXPERT)
    return jnp.sum(outputs * weights[..., None], 1).astype(x.dtype).reshape(x.shape)
