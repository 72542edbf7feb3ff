"""A layer's routed experts on one device, computing only those that the tokens chose."""

from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp

from shoal_trainers.lm.kernels.gmm.permute import Matmul
from shoal_trainers.lm.model.context import Context
from shoal_trainers.lm.model.layers import swiglu
from shoal_trainers.lm.model.moe import RoutedExperts


class ChosenExperts:
    """Stands in for `RoutedExperts`, which copies every expert's weights to join two of them."""

    def __init__(self, experts: RoutedExperts) -> None:
        self._experts = experts

    def __call__(
        self, x: jax.Array, expert_ids: jax.Array, gates: jax.Array, context: Context
    ) -> jax.Array:
        projections = self._experts.gate_proj, self._experts.up_proj, self._experts.down_proj
        weights = [(p.weight[...], p.adapter()) for p in projections]
        if x.shape[1] > 1:
            return context.kernels.experts(_expert, weights, x[0], expert_ids[0], gates[0])[None]

        def add_expert(y: jax.Array, choice: tuple[jax.Array, jax.Array]) -> Any:
            number, gate = choice
            own = jax.tree.map(lambda stacked: stacked[number], weights)
            return y + _expert(lambda rows, matrix: rows @ matrix.T, own, x[0], gate[None]), None

        y, _ = jax.lax.scan(add_expert, jnp.zeros(x.shape), (expert_ids[0, 0], gates[0, 0]))
        return y.astype(x.dtype)


def _expert(matmul: Matmul, weights: Any, rows: jax.Array, gates: jax.Array) -> jax.Array:
    def project(x: jax.Array, weight: jax.Array, adapter: Any) -> jax.Array:
        return matmul(x, weight) + (reduce(matmul, adapter, x) if adapter else 0)

    gate, up, down = weights
    return project(swiglu(project(rows, *gate), project(rows, *up), gates[:, None]), *down)
