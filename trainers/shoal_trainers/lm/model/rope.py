"""Rotary position embeddings (RoPE), with linear, Llama 3 or YaRN (Peng et al., 2023) scaling."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from shoal_trainers.lm.architecture import ModelConfig


class Rotary(NamedTuple):
    cos: jax.Array  # [batch, token, rotary_dim / 2]
    sin: jax.Array

    @classmethod
    def at(cls, positions: jax.Array, config: ModelConfig, dim: int | None = None) -> "Rotary":
        """`dim` is the number of features to turn, by default the attention's."""
        inv_freq = _inv_freq(config, dim or config.attention.rotary_dim)
        angles = positions[..., None] * inv_freq.astype(np.float32)
        factor = _attention_factor(config)
        return cls(factor * jnp.cos(angles), factor * jnp.sin(angles))

    @classmethod
    def of_indexer(cls, positions: jax.Array, config: ModelConfig) -> "Rotary | None":
        return cls.at(positions, config, config.indexer.rotary_dim) if config.indexer else None


def apply_rotary(x: jax.Array, rotary: Rotary) -> jax.Array:
    """Rotates the pairs (0, n), (1, n + 1), ... of the first 2n features, as `rotate_half` does."""
    n = rotary.cos.shape[-1]
    return jnp.concatenate([_rotate(x[..., :n], x[..., n : 2 * n], rotary), x[..., 2 * n :]], -1)


def apply_rotary_interleaved(x: jax.Array, rotary: Rotary) -> jax.Array:
    """Rotates the pairs (0, 1), (2, 3), ... This reorders the features, alike for q and k."""
    n = rotary.cos.shape[-1]
    pairs = x[..., : 2 * n].reshape(*x.shape[:-1], n, 2)
    return jnp.concatenate([_rotate(pairs[..., 0], pairs[..., 1], rotary), x[..., 2 * n :]], -1)


def softmax_mscale(config: ModelConfig) -> float:
    """Returns the factor by which DeepSeek's YaRN multiplies the softmax scale of MLA."""
    return _yarn_mscale(config, config.rope_parameters.mscale_all_dim or 0) ** 2


def _rotate(a: jax.Array, b: jax.Array, rotary: Rotary) -> jax.Array:
    cos, sin = (jnp.expand_dims(part, range(2, a.ndim - 1)) for part in rotary)  # over the heads
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(a.dtype)


def _inv_freq(config: ModelConfig, dim: int) -> np.ndarray:
    """Scaling slows each pair's rotation by the factor, wholly or in part."""
    rope = config.rope_parameters
    inv_freq = rope.rope_theta ** (-np.arange(0, dim, 2) / dim)
    match rope.rope_type:
        case "default" | "dynamic":
            return inv_freq
        case "linear":
            ramp = np.ones_like(inv_freq)
        case "llama3":
            ramp = _llama3_ramp(config, inv_freq)
        case "yarn":
            ramp = _yarn_ramp(config, dim)
    return inv_freq * (1 - ramp + ramp / _scaling_factor(config))


def _llama3_ramp(config: ModelConfig, inv_freq: np.ndarray) -> np.ndarray:
    """Falls from 1 to 0 with the rotations that a pair makes within the original length."""
    rope, rotations = config.rope_parameters, _original_length(config) * inv_freq / math.tau
    ends = np.array([rope.low_freq_factor, rope.high_freq_factor])
    return np.interp(rotations, ends, [1, 0])


def _yarn_ramp(config: ModelConfig, dim: int) -> np.ndarray:
    rope = config.rope_parameters

    def correction_dim(rotations: float) -> float:
        wavelength = _original_length(config) / rotations
        return dim / 2 * math.log(wavelength / math.tau, rope.rope_theta)

    # High frequencies are kept, low ones are interpolated, and a linear ramp joins the two.
    low, high = correction_dim(rope.beta_fast), correction_dim(rope.beta_slow)
    if rope.truncate:
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, dim - 1)
    return np.clip((np.arange(dim / 2) - low) / (high - low or 1e-3), 0, 1)


def _attention_factor(config: ModelConfig) -> float:
    rope = config.rope_parameters
    if rope.rope_type != "yarn":
        return 1
    if rope.attention_factor:
        return rope.attention_factor
    if rope.mscale and rope.mscale_all_dim:
        return _yarn_mscale(config, rope.mscale) / _yarn_mscale(config, rope.mscale_all_dim)
    return _yarn_mscale(config, 1)


def _yarn_mscale(config: ModelConfig, mscale: float) -> float:
    return 1 + 0.1 * mscale * math.log(max(1, _scaling_factor(config)))


def _scaling_factor(config: ModelConfig) -> float:
    rope = config.rope_parameters
    if rope.rope_type == "default":
        return 1
    return rope.factor or config.max_position_embeddings / _original_length(config)


def _original_length(config: ModelConfig) -> int:
    original = config.rope_parameters.original_max_position_embeddings
    return original or config.max_position_embeddings
