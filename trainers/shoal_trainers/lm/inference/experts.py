"""A layer's routed experts on one device, computing only those that the tokens chose."""

from typing import Any

import jax
import jax.numpy as jnp

from shoal_trainers.lm.kernels.gmm.xla import tiled_experts
from shoal_trainers.lm.model.context import Context
from shoal_trainers.lm.model.layers import swiglu
from shoal_trainers.lm.model.moe import RoutedExperts

_TILE_SIZE = 128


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
            return tiled_experts(_expert, _TILE_SIZE, weights, x[0], expert_ids[0], gates[0])[None]

        def add_expert(y: jax.Array, choice: tuple[jax.Array, jax.Array]) -> Any:
            number, gate = choice
            own = jax.tree.map(lambda stacked: stacked[number], weights)
            return y + _expert(None, own, x[0], gate[None]), None

        y, _ = jax.lax.scan(add_expert, jnp.zeros(x.shape), (expert_ids[0, 0], gates[0, 0]))
        return y.astype(x.dtype)


def _expert(_matmul: object, weights: Any, rows: jax.Array, gates: jax.Array) -> jax.Array:
    """Tokens are columns here. With few of them, that halves the time of XLA's CPU matmuls."""

    def project(x: jax.Array, weight: jax.Array, adapter: Any) -> jax.Array:
        return weight @ x + (adapter[1] @ (adapter[0] @ x) if adapter else 0)

    (gate, up, down), columns = weights, jax.lax.optimization_barrier(rows.T)
    hidden = swiglu(project(columns, *gate), project(columns, *up), gates)
    return jax.lax.optimization_barrier(project(hidden, *down)).T
