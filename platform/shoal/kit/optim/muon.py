"""Muon, as Kimi K2 was trained with (arXiv:2507.20534): orthogonalised momentum for matrices."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from shoal.kit.optim.adamw import AdamW, StepScalars
from shoal.kit.optim.protocol import Arrays
from shoal.kit.optim.rounding import updated
from shoal.kit.parameters import Trained
from shoal.parallel.layout import axes_by_dimension

_COEFFICIENTS, _ITERATIONS, _EPSILON = (3.4445, -4.7750, 2.0315), 5, 1e-7
_ADAMW_RMS = 0.2  # updates get about the size of AdamW's, so that the two share a learning rate


class Muon(AdamW):
    """A hidden layer's matrix has only a momentum, `mu`. All other parameters use AdamW."""

    carry_key = "muon"

    def _fresh_state(self, parameters: Arrays) -> dict[str, Any]:
        state = super()._fresh_state(parameters)
        return state | {
            "nu": {p.name: state["nu"][p.name] for p in self._trained if not p.uses_muon}
        }

    def _update_part(
        self, part: Trained, weight: jax.Array, inputs: Any, moments: Any, step: StepScalars
    ) -> tuple[jax.Array, Any]:
        if not part.uses_muon:
            return super()._update_part(part, weight, inputs, moments, step)
        gradient, seeds = inputs[0].astype(jnp.float32), inputs[1]
        direction, moments = self._elementwise(self._momentum)(gradient, seeds, moments, step)
        direction = _ADAMW_RMS * math.sqrt(max(weight.shape[-2:])) * orthogonalized(direction)
        return self._descended(weight, direction, part.decays, seeds, step), moments

    def _momentum(
        self, gradient: jax.Array, seeds: Any, moments: Any, step: StepScalars
    ) -> tuple[jax.Array, Any]:
        beta, gradient = self._settings.momentum, step.clip_scale * gradient
        momentum = beta * moments[0].astype(jnp.float32) + (1 - beta) * gradient
        direction = beta * momentum + (1 - beta) * gradient if self._settings.nesterov else momentum
        return direction, (updated(moments[0], momentum, seeds, step.finite, is_moment=True),)


def orthogonalized(matrices: jax.Array) -> jax.Array:
    """Orthogonalises each matrix in the last two axes.

    The devices that shard the matrices trade their shards, so that each gets some whole ones.
    """
    sharding = jax.typeof(matrices).sharding
    spec, groups = sharding.spec, axes_by_dimension(sharding.spec, matrices.ndim)[-2:]
    devices = math.prod(sharding.mesh.shape[axis] for axes in groups for axis in axes)
    trades = [(axes, dimension) for dimension, axes in enumerate(groups, 1) if axes]

    def on_each_device(shards: jax.Array) -> jax.Array:
        x = shards.reshape(-1, *shards.shape[-2:])
        count, x = len(x), jnp.pad(x, [(0, -len(x) % devices), (0, 0), (0, 0)])
        for axes, dimension in trades:
            x = jax.lax.all_to_all(x, axes, 0, dimension, tiled=True)
        x = jax.lax.map(_newton_schulz, x)
        for axes, dimension in reversed(trades):
            x = jax.lax.all_to_all(x, axes, dimension, 0, tiled=True)
        return x[:count].reshape(shards.shape)

    sharded = partial(jax.shard_map, in_specs=spec, out_specs=spec, check_vma=False)
    return (sharded(on_each_device) if any(spec) else on_each_device)(matrices)


def _newton_schulz(x: jax.Array) -> jax.Array:
    """Moves every singular value close to 1."""
    if x.shape[0] > x.shape[1]:  # the Gram matrix should be the smaller one
        return _newton_schulz(x.T).T
    a, b, c = _COEFFICIENTS

    def iteration(_: jax.Array, x: jax.Array) -> jax.Array:
        gram = x @ x.T
        return a * x + (b * gram + c * gram @ gram) @ x

    return jax.lax.fori_loop(
        0, _ITERATIONS, iteration, x / jnp.maximum(jnp.linalg.norm(x), _EPSILON)
    )
