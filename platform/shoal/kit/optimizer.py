"""AdamW and its schedules, over the trained parameters alone."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

from shoal.job.schema import Optimizer
from shoal.kit.parameters import Trained

Arrays = dict[str, jax.Array]


def learning_rate(settings: Optimizer, stage_steps: int, steps_done: jax.Array) -> jax.Array:
    """The rate of a stage's next step. Neither warm-up nor decay spends a step at rate 0."""
    horizon = settings.decay_steps or stage_steps
    decay_start = settings.warmup_steps
    if settings.schedule == "wsd":
        decay_start = max(decay_start, horizon - max(1, round(horizon * settings.decay_fraction)))
    length, floor = max(1, horizon - decay_start), settings.final_lr_fraction
    match settings.schedule:
        case "constant":
            decay = optax.constant_schedule(1.0)
        case "cosine":
            decay = optax.cosine_decay_schedule(1.0, length, alpha=floor)
        case "linear" | "wsd":
            decay = optax.linear_schedule(1.0, floor, length)
    warmup = jnp.minimum(1.0, (steps_done + 1) / max(1, settings.warmup_steps))
    return settings.lr * warmup * decay(jnp.maximum(0, steps_done - decay_start))


class AdamW:
    """Computes in float32. Its state is plain dictionaries, which keeps checkpoints stable."""

    def __init__(self, settings: Optimizer, trained: Sequence[Trained]) -> None:
        self._settings = settings
        self._trained = trained
        self._adam = optax.scale_by_adam(settings.b1, settings.b2, settings.eps)

    def init(self, parameters: Arrays, previous: dict[str, Any] | None) -> dict[str, Any]:
        """Takes over the previous stage's state if that was for the same parameters."""
        if previous and previous["mu"].keys() == parameters.keys() and not self._settings.reset:
            return self._stored(optax.ScaleByAdamState(**previous))
        return self._stored(self._adam.init(parameters))

    def update(
        self, parameters: Arrays, state: dict[str, Any], gradients: Arrays, lr: jax.Array
    ) -> tuple[Arrays, dict[str, Any]]:
        moments = {key: optax.tree.cast(state[key], jnp.float32) for key in ("mu", "nu")}
        directions, adam = self._adam.update(
            self._clipped(gradients), optax.ScaleByAdamState(state["count"], **moments)
        )
        updated = {}
        for part in self._trained:
            old, direction = parameters[part.name], directions[part.name]
            if part.decays:
                direction += self._settings.weight_decay * old.astype(jnp.float32)
            updated[part.name] = (old - lr * direction).astype(old.dtype)
        return updated, self._stored(adam)

    def _clipped(self, gradients: Arrays) -> Arrays:
        if (limit := self._settings.clip_norm) is None:
            return gradients
        clipped: Arrays = {}
        for group in sorted({part.clip_group for part in self._trained}):
            members = {p.name: gradients[p.name] for p in self._trained if p.clip_group == group}
            clipped |= optax.tree.scale(limit / jnp.maximum(norm(members), limit), members)
        return clipped

    def _stored(self, adam: optax.ScaleByAdamState) -> dict[str, Any]:
        mu, nu = optax.tree.cast((adam.mu, adam.nu), self._settings.moment_dtype)
        return {"count": adam.count, "mu": mu, "nu": nu}


def norm(arrays: Arrays) -> jax.Array:
    return jnp.sqrt(sum(jnp.sum(jnp.square(array)) for array in arrays.values()))
