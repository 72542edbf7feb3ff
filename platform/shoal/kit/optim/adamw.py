"""AdamW and its schedules, over the trained parameters alone."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax

from shoal.job.optimizer import Optimizer
from shoal.kit.optim.offload import by_layer
from shoal.kit.parameters import Trained
from shoal.parallel.memory_spaces import placed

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

    def __init__(
        self,
        settings: Optimizer,
        trained: Sequence[Trained],
        offloads: bool = False,
        accelerator: str = "cpu",
    ) -> None:
        self._settings, self._trained, self._offloads = settings, trained, offloads
        self._on_host = offloads and accelerator != "cpu"  # whose programs have one kind of memory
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
        sound: jax.Array | bool = True,
    ) -> tuple[Arrays, dict[str, Any]]:
        """Changes nothing unless the gradients are `sound`."""
        updated, mu, nu, scales = {}, {}, {}, self._clipping(gradients)
        for part in self._trained:
            name, change = part.name, partial(self._change, part.decays)
            apply = partial(by_layer, change) if self._offloads else change
            moments = state["mu"][name], state["nu"][name]
            scalars = state["count"], lr, scales[part.clip_group], sound
            updated[name], (mu[name], nu[name]) = apply(
                parameters[name], gradients[name], moments, scalars
            )
        return updated, {"count": state["count"] + sound, "mu": mu, "nu": nu}

    def _change(
        self, decays: bool, weight: jax.Array, gradient: jax.Array, moments: Any, scalars: Any
    ) -> tuple[jax.Array, Any]:
        count, lr, scale, sound = scalars
        before = optax.ScaleByAdamState(count, *optax.tree.cast(moments, jnp.float32))
        direction, after = self._adam.update(scale * gradient, before)
        if decays:
            direction += self._settings.weight_decay * weight.astype(jnp.float32)
        return jax.tree.map(
            lambda new, old: jnp.where(sound, new.astype(old.dtype), old),
            (weight - lr * direction, (after.mu, after.nu)),
            (weight, tuple(moments)),
        )

    def _clipping(self, gradients: Arrays) -> dict[str, jax.Array | float]:
        """The factor for each group's gradients."""
        limit, scales = self._settings.clip_norm, dict[str, jax.Array | float]()
        for group in sorted({part.clip_group for part in self._trained}):
            members = {p.name: gradients[p.name] for p in self._trained if p.clip_group == group}
            scales[group] = limit / jnp.maximum(norm(members), limit) if limit else 1.0
        return scales

    def _stored(self, moment: jax.Array) -> jax.Array:
        if moment.dtype != self._settings.moment_dtype:
            moment = placed(moment, on_host=False).astype(self._settings.moment_dtype)
        return placed(moment, self._on_host)


def norm(arrays: Arrays) -> jax.Array:
    return jnp.sqrt(sum(jnp.sum(jnp.square(array)) for array in arrays.values()))
