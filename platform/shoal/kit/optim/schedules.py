"""Learning-rate schedules."""

import jax
import jax.numpy as jnp
import optax

from shoal.job.optimizer import Optimizer as OptimizerConfig


def learning_rate(settings: OptimizerConfig, stage_steps: int, steps_done: jax.Array) -> jax.Array:
    """Returns the rate of a stage's next step. No step of the warm-up or decay has the rate 0."""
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
