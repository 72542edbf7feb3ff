"""AdamW, over the trained parameters alone."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax

from shoal.job.optimizer import Optimizer as OptimizerConfig
from shoal.kit.optim.clipping import clip_scales
from shoal.kit.optim.offload import by_layer
from shoal.kit.optim.protocol import Arrays
from shoal.kit.parameters import Trained
from shoal.parallel.memory_spaces import placed


class AdamW:
    """It computes in float32. Its state is plain dictionaries, which keeps checkpoints stable."""

    carry_key = "adam"

    def __init__(
        self,
        settings: OptimizerConfig,
        trained: Sequence[Trained],
        offload: bool = False,
        accelerator: str = "cpu",
    ) -> None:
        self._settings, self._trained, self._offload = settings, trained, offload
        self._on_host = offload and accelerator != "cpu"  # a CPU has only one memory space
        self._adam = optax.scale_by_adam(settings.b1, settings.b2, settings.eps)

    def init(self, parameters: Arrays, previous: dict[str, Any] | None) -> dict[str, Any]:
        """Takes over the previous stage's state if that was for the same parameters."""
        same = previous and previous["mu"].keys() == parameters.keys() and not self._settings.reset
        state = previous if previous and same else self._adam.init(parameters)._asdict()
        return state | jax.tree.map(self._stored, {key: state[key] for key in ("mu", "nu")})

    def update(
        self,
        parameters: Arrays,
        state: dict[str, Any],
        gradients: Arrays,
        lr: jax.Array,
        finite: jax.Array | bool = True,
    ) -> tuple[Arrays, dict[str, Any]]:
        scales = clip_scales(gradients, self._trained, self._settings.clip_norm)
        updated, mu, nu = {}, {}, {}
        for part in self._trained:
            name, change = part.name, partial(self._update_array, part.decays)
            apply = partial(by_layer, change) if self._offload else change
            moments = state["mu"][name], state["nu"][name]
            scalars = state["count"], lr, scales[part.clip_group], finite
            updated[name], (mu[name], nu[name]) = apply(
                parameters[name], gradients[name], moments, scalars
            )
        return updated, {"count": state["count"] + finite, "mu": mu, "nu": nu}

    def _update_array(
        self, decays: bool, weight: jax.Array, gradient: jax.Array, moments: Any, scalars: Any
    ) -> tuple[jax.Array, Any]:
        count, lr, scale, finite = scalars
        before = optax.ScaleByAdamState(count, *optax.tree.cast(moments, jnp.float32))
        direction, after = self._adam.update(scale * gradient, before)
        if decays:
            direction += self._settings.weight_decay * weight.astype(jnp.float32)
        return jax.tree.map(
            lambda new, old: jnp.where(finite, new.astype(old.dtype), old),
            (weight - lr * direction, (after.mu, after.nu)),
            (weight, tuple(moments)),
        )

    def _stored(self, moment: jax.Array) -> jax.Array:
        if moment.dtype != self._settings.moment_dtype:
            moment = placed(moment, on_host=False).astype(self._settings.moment_dtype)
        return placed(moment, self._on_host)
