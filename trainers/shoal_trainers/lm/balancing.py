"""What a step does with the experts' loads: it moves the router biases, and reports metrics."""

from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from shoal.trainer import Metrics, Model
from shoal_trainers.lm.architecture import Stack, stack_of
from shoal_trainers.lm.model.router import update_bias
from shoal_trainers.lm.roles import Role, Roles


class LoadBalancer:
    """Its methods take `load`, the tokens of each [routed layer, expert]."""

    def __init__(
        self,
        stacks: Sequence[Stack],
        roles: Roles,
        trained_layers: Mapping[str, np.ndarray],
        bias_rate: float,
    ) -> None:
        self._stacks, self._rate = stacks, bias_rate
        self._routed = np.array([stack.routed for stack in stacks for _ in stack.layers])
        routers = {stack_of(p): m for p, m in trained_layers.items() if roles[p] is Role.ROUTER}
        # A bias moves only in the layers whose router trains.
        self.moving_biases = {
            path: routers[stack_of(path)]
            for path, role in roles.items()
            if role is Role.ROUTER_BIAS and bias_rate and stack_of(path) in routers
        }

    def updated_biases(self, model: Model, load: jax.Array) -> Model:
        updated = {}
        for path, moves in self.moving_biases.items():
            first = self._routed[: self._stacks[stack_of(path) or 0].layers.start].sum()
            moved = update_bias(model[path], load[first : first + len(moves)], self._rate)
            updated[path] = jnp.where(moves[:, None], moved, model[path])
        return updated

    def metrics(self, load: jax.Array) -> Metrics:
        relative = load / jnp.maximum(load.mean(-1, keepdims=True), 1e-9)
        return {
            "moe/load": jnp.where(self._routed[:, None], load[np.cumsum(self._routed) - 1], 0),
            "moe/load_max": relative.max(),
            "moe/load_min": relative.min(),
            "moe/idle_experts": jnp.mean(load == 0),
        }
