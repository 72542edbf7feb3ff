"""AdamW, over the trained parameters alone."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from shoal.job.optimizer import Optimizer as OptimizerConfig
from shoal.kit.optim.clipping import clip_scales
from shoal.kit.optim.offload import Update, by_layer
from shoal.kit.optim.protocol import Arrays
from shoal.kit.optim.rounding import rounding_seeds, updated
from shoal.kit.parameters import Trained
from shoal.parallel.memory_spaces import placed


class StepScalars(NamedTuple):
    updates: jax.Array  # so far
    lr: jax.Array
    clip_scale: jax.Array | float
    finite: jax.Array | bool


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
        state = previous if previous and same else self._fresh_state(parameters)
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
        weights, after = {}, {"count": state["count"] + finite, "mu": {}, "nu": {}}
        for part in self._trained:
            name, keys = part.name, [key for key in ("mu", "nu") if part.name in state[key]]
            seeds = rounding_seeds(self._settings, name, parameters[name], state["count"])
            step = StepScalars(state["count"], lr, scales[part.clip_group], finite)
            weights[name], moments = self._update_part(
                part,
                parameters[name],
                (gradients[name], seeds),
                [state[k][name] for k in keys],
                step,
            )
            for key, moment in zip(keys, moments, strict=True):
                after[key][name] = moment
        return weights, after

    def _fresh_state(self, parameters: Arrays) -> dict[str, Any]:
        return self._adam.init(parameters)._asdict()

    def _update_part(
        self, part: Trained, weight: jax.Array, inputs: Any, moments: Any, step: StepScalars
    ) -> tuple[jax.Array, Any]:
        return self._elementwise(partial(self._adamw, part.decays))(weight, inputs, moments, step)

    def _elementwise(self, update: Update) -> Update:
        return partial(by_layer, update) if self._offload else update

    def _adamw(
        self, decays: bool, weight: jax.Array, inputs: Any, moments: Any, step: StepScalars
    ) -> tuple[jax.Array, Any]:
        gradient, seeds = inputs
        before = optax.ScaleByAdamState(step.updates, *optax.tree.cast(moments, jnp.float32))
        direction, after = self._adam.update(step.clip_scale * gradient.astype(jnp.float32), before)
        mu = updated(moments[0], after.mu, seeds, step.finite, is_moment=True)
        nu = updated(moments[1], after.nu, seeds, step.finite, is_moment=True)
        return self._descended(weight, direction, decays, seeds, step), (mu, nu)

    def _descended(
        self, weight: jax.Array, direction: Any, decays: bool, seeds: Any, step: StepScalars
    ) -> jax.Array:
        if decays:
            direction += self._settings.weight_decay * weight.astype(jnp.float32)
        return updated(weight, weight - step.lr * direction, seeds, step.finite)

    def _stored(self, moment: jax.Array) -> jax.Array:
        if moment.dtype != self._settings.moment_dtype:
            moment = placed(moment, on_host=False).astype(self._settings.moment_dtype)
        return placed(moment, self._on_host)
