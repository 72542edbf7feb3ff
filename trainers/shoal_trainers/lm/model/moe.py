"""The mixture-of-experts (MoE) layer: routed experts, and any shared experts."""

from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from shoal_trainers.lm.architecture import ModelConfig, MoeSpec
from shoal_trainers.lm.kernels.gmm.permute import Matmul
from shoal_trainers.lm.model.context import Aux, Context
from shoal_trainers.lm.model.layers import FeedForward, Projection, swiglu
from shoal_trainers.lm.model.router import Router
from shoal_trainers.lm.parallel.expert.dispatch import dispatch_and_combine
from shoal_trainers.lm.parallel.expert.rounds import ShardedExperts
from shoal_trainers.lm.parallel.feed_forward import TensorParallel
from shoal_trainers.lm.roles import Role


class MixtureOfExperts(nnx.Module):
    def __init__(self, spec: MoeSpec, config: ModelConfig, rngs: nnx.Rngs) -> None:
        self.gate = Router(spec, config, rngs)
        self.experts = RoutedExperts(spec, config, rngs)
        shared_size = spec.shared_intermediate_size
        self.shared_experts = FeedForward(shared_size, config, rngs) if shared_size else None

    def __call__(self, x: jax.Array, context: Context) -> tuple[jax.Array, Aux]:
        expert_ids, gates, aux = self.gate(x, context)
        y = self.experts(x, expert_ids, gates, context)
        if self.shared_experts:
            y += self.shared_experts(x, context.groups)
        return y, aux


class RoutedExperts(nnx.Module):
    def __init__(self, spec: MoeSpec, config: ModelConfig, rngs: nnx.Rngs) -> None:
        experts, hidden, intermediate = spec.num_experts, config.hidden_size, spec.intermediate_size
        self.gate_proj = Projection((experts, intermediate, hidden), Role.EXPERT_IN, config, rngs)
        self.up_proj = Projection((experts, intermediate, hidden), Role.EXPERT_IN, config, rngs)
        self.down_proj = Projection((experts, hidden, intermediate), Role.EXPERT_OUT, config, rngs)

    def __call__(
        self, x: jax.Array, expert_ids: jax.Array, gates: jax.Array, context: Context
    ) -> jax.Array:
        # An axis that shards the experts does not also shard each expert's matrices.
        groups, ep = context.groups, context.groups.expert
        tp = TensorParallel(groups.tensor.without(ep), groups.tensor_transpose.without(ep))

        def expert(matmul: Matmul, weights: Any, rows: jax.Array, gates: jax.Array) -> jax.Array:
            w_gate_up, w_down, (gate_lora, up_lora, down_lora) = weights

            def adapted(y: jax.Array, x: jax.Array, adapter: Any) -> jax.Array:
                return y + reduce(matmul, adapter, x) if adapter else y

            gate, up = jnp.split(matmul(rows, w_gate_up), 2, 1)
            gate, up = adapted(gate, rows, gate_lora), adapted(up, rows, up_lora)
            # Gating before the down projection spares the backward pass the experts' outputs.
            hidden = swiglu(*tp.reduce_intermediate(gate, up), gates[:, None])
            return adapted(matmul(hidden, w_down), hidden, down_lora)

        projections = self.gate_proj, self.up_proj, self.down_proj
        gate, up, down = (p.weight[...] for p in projections)
        weights = jnp.concatenate([gate, up], 1), down, [p.adapter() for p in projections]
        compute = partial(context.kernels.experts, expert)
        experts = ShardedExperts(compute, len(down), ep, groups.slice, groups.expert_on_host)
        x = tp.gather_inputs(x)
        expert_ids, gates = tp.gather_routing(expert_ids), tp.gather_routing(gates)
        flat = (array.reshape(-1, array.shape[-1]) for array in (x, expert_ids, gates))
        y = dispatch_and_combine(context.kernels.dispatch, experts, weights, *flat)
        return tp.scatter_outputs(y.reshape(x.shape))
