"""Rotary position embeddings, stretched by YaRN (Peng et al., 2023)."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from shoal_trainers.lm.config import DeepseekConfig, ModelConfig


class Rotation(NamedTuple):
    cos: jax.Array  # [batch, length, pair]
    sin: jax.Array

    @classmethod
    def at(cls, positions: jax.Array, config: ModelConfig) -> "Rotation":
        angles = positions[..., None] * _frequencies(config).astype(np.float32)
        amplitude = _amplitude(config)
        return cls(amplitude * jnp.cos(angles), amplitude * jnp.sin(angles))

    def interleaved(self, x: jax.Array) -> jax.Array:
        """Turns the pairs (0, 1), (2, 3), ... The result is reordered, alike for q and k."""
        pairs = x.reshape(*x.shape[:-1], -1, 2)
        return self._turn(pairs[..., 0], pairs[..., 1])

    def half_split(self, x: jax.Array) -> jax.Array:
        """Turns the pairs (0, n), (1, n + 1), ... of the first 2n entries."""
        n = self.cos.shape[-1]
        return jnp.concatenate([self._turn(x[..., :n], x[..., n : 2 * n]), x[..., 2 * n :]], -1)

    def _turn(self, a: jax.Array, b: jax.Array) -> jax.Array:
        cos, sin = (jnp.expand_dims(part, range(2, a.ndim - 1)) for part in self)  # over heads
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(a.dtype)


def softmax_scale(config: DeepseekConfig) -> float:
    scale = (config.qk_nope_head_dim + config.qk_rope_head_dim) ** -0.5
    return scale * _temperature(config, config.rope_parameters.mscale_all_dim or 0) ** 2


def _frequencies(config: ModelConfig) -> np.ndarray:
    rope, dim = config.rope_parameters, config.rope_dim
    pairs = np.arange(dim // 2)
    frequencies = rope.rope_theta ** (-2 * pairs / dim)
    if rope.rope_type == "default":
        return frequencies

    def pair_that_turns(times: float) -> float:
        wavelength = _original_length(config) / times
        return dim / 2 * math.log(wavelength / math.tau, rope.rope_theta)

    # Fast pairs keep their frequency, slow ones are stretched, and a ramp joins the two.
    fast, slow = pair_that_turns(rope.beta_fast), pair_that_turns(rope.beta_slow)
    if rope.truncate:
        fast, slow = math.floor(fast), math.ceil(slow)
    fast, slow = max(fast, 0), min(slow, dim - 1)
    stretched = np.clip((pairs - fast) / (slow - fast or 1e-3), 0, 1)
    return frequencies * (1 - stretched + stretched / _stretch(config))


def _amplitude(config: ModelConfig) -> float:
    rope = config.rope_parameters
    if rope.rope_type == "yarn" and rope.attention_factor:
        return rope.attention_factor
    if rope.mscale and rope.mscale_all_dim:
        return _temperature(config, rope.mscale) / _temperature(config, rope.mscale_all_dim)
    return _temperature(config, 1)


def _temperature(config: ModelConfig, strength: float) -> float:
    return 1 + 0.1 * strength * math.log(max(1, _stretch(config)))


def _stretch(config: ModelConfig) -> float:
    if config.rope_parameters.rope_type == "default":
        return 1
    trained_to = config.max_position_embeddings
    return config.rope_parameters.factor or trained_to / _original_length(config)


def _original_length(config: ModelConfig) -> int:
    original = config.rope_parameters.original_max_position_embeddings
    return original or config.max_position_embeddings
