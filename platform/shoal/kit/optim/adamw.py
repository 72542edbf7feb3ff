"""AdamW, over the trained parameters alone."""

import zlib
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
from shoal.kit.optim.rounding import index_seeds, random_bits, round_stochastically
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
            inputs = gradients[name], self._rounding_seeds(name, parameters[name], state["count"])
            updated[name], (mu[name], nu[name]) = apply(parameters[name], inputs, moments, scalars)
        return updated, {"count": state["count"] + finite, "mu": mu, "nu": nu}

    def _rounding_seeds(self, name: str, weight: jax.Array, count: jax.Array) -> list[jax.Array]:
        """Returns none unless something is to be rounded stochastically."""
        settings = self._settings
        has_bfloat16 = weight.dtype == jnp.bfloat16 or settings.moment_dtype == "bfloat16"
        if settings.rounding == "nearest" or not has_bfloat16:
            return []
        key = jax.random.fold_in(jax.random.key(zlib.crc32(name.encode())), count)
        return index_seeds(key, weight.shape)

    def _update_array(
        self, decays: bool, weight: jax.Array, inputs: Any, moments: Any, scalars: Any
    ) -> tuple[jax.Array, Any]:
        (gradient, seeds), (count, lr, scale, finite) = inputs, scalars
        before = optax.ScaleByAdamState(count, *optax.tree.cast(moments, jnp.float32))
        direction, after = self._adam.update(scale * gradient.astype(jnp.float32), before)
        if decays:
            direction += self._settings.weight_decay * weight.astype(jnp.float32)

        def stored(new: jax.Array, old: jax.Array, shift: int) -> jax.Array:
            if seeds and old.dtype == jnp.bfloat16:
                new = round_stochastically(new, random_bits(seeds, weight) >> shift)
            return jnp.where(finite, new.astype(old.dtype), old)

        # The weight takes the low half of the random bits, and its moments the high half.
        mu, nu = stored(after.mu, moments[0], 16), stored(after.nu, moments[1], 16)
        return stored(weight - lr * direction, weight, 0), (mu, nu)

    def _stored(self, moment: jax.Array) -> jax.Array:
        if moment.dtype != self._settings.moment_dtype:
            moment = placed(moment, on_host=False).astype(self._settings.moment_dtype)
        return placed(moment, self._on_host)
