"""Small layers whose attributes and shapes are those of Hugging Face's files."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from flax import nnx

from shoal_trainers.lm.config import ModelConfig
from shoal_trainers.lm.parallel.collectives import Devices, Group
from shoal_trainers.lm.remat import kept


class Matrix(nnx.Module):
    def __init__(self, shape: tuple[int, ...], config: ModelConfig, rngs: nnx.Rngs) -> None:
        values = config.initializer_range * jax.random.normal(rngs.params(), shape)
        self.weight = nnx.Param(values.astype(config.param_dtype))


class Linear(Matrix):
    def __init__(
        self, inputs: int, outputs: int, config: ModelConfig, rngs: nnx.Rngs, bias: bool = False
    ) -> None:
        super().__init__((outputs, inputs), config, rngs)
        self.bias = nnx.Param(jnp.zeros(outputs, config.param_dtype)) if bias else None

    def __call__(self, x: jax.Array, split_over: Group | None = None) -> jax.Array:
        """If the inputs are `split_over` a group, each device gets the sum for its own tokens."""
        # Flat, or XLA's CPU backend copies the output's gradient to transpose it.
        y = jnp.einsum("ti,oi->to", x.reshape(-1, x.shape[-1]), self.weight[...].astype(x.dtype))
        y = y.reshape(*x.shape[:-1], -1)
        y = kept("product", split_over.sum_scatter(y, 1) if split_over else y)
        return y if self.bias is None else y + self.bias[...].astype(y.dtype)


class Embedding(Matrix):
    def __init__(self, shape: tuple[int, ...], config: ModelConfig, rngs: nnx.Rngs) -> None:
        super().__init__(shape, config, rngs)
        self.config = config

    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = self.weight[...].astype(jnp.float32)[tokens].astype(self.config.dtype)
        if (pad := self.config.pad_token_id) is None:
            return x
        # As in transformers, the padding token's row does not learn.
        return jnp.where(
            tokens[..., None] == pad % self.config.vocab_size, jax.lax.stop_gradient(x), x
        )


class RMSNorm(nnx.Module):
    def __init__(self, size: int, config: ModelConfig, eps: float = 1e-6) -> None:
        self.weight = nnx.Param(jnp.ones(size, config.param_dtype))
        self.eps = eps

    def __call__(self, x: jax.Array) -> jax.Array:
        # Flat, since XLA's CPU backend is slow to reduce over an axis of length 1.
        unit = _unit_rms(x.reshape(-1, x.shape[-1]).astype(jnp.float32), self.eps)
        return (self.weight[...] * unit).astype(x.dtype).reshape(x.shape)


class LayerNorm(nnx.Module):
    def __init__(self, size: int, config: ModelConfig) -> None:
        self.weight = nnx.Param(jnp.ones(size, config.param_dtype))
        self.bias = nnx.Param(jnp.zeros(size, config.param_dtype))

    def __call__(self, x: jax.Array) -> jax.Array:
        centred = x - x.mean(-1, jnp.float32, keepdims=True)
        return (self.weight[...] * _unit_rms(centred, 1e-6) + self.bias[...]).astype(x.dtype)


@dataclass(frozen=True)
class FeedForwardTeam:
    """The devices that share a feed-forward layer's matrices, and so work on the same tokens."""

    tensor: Group  # splits the hidden dimension
    transpose: Group  # splits the model's

    def inputs(self, x: jax.Array) -> jax.Array:
        """From this device's tokens to its columns of the team's tokens."""
        return self.tensor.gather(self.transpose.exchange(x, split=2, join=1), 1)

    def beside_inputs(self, per_token: jax.Array) -> jax.Array:
        return self.tensor.gather(self.transpose.gather(per_token, 1), 1)

    def hidden(self, gate: jax.Array, up: jax.Array, scale: jax.Array | float = 1) -> jax.Array:
        gate, up = self.transpose.sum((gate, up))
        return (jax.nn.silu(gate) * up * scale).astype(up.dtype)

    def outputs(self, y: jax.Array) -> jax.Array:
        return self.transpose.exchange(self.tensor.sum_scatter(y, 1), split=1, join=2)


class FeedForward(nnx.Module):
    def __init__(self, width: int, config: ModelConfig, rngs: nnx.Rngs) -> None:
        self.gate_proj = Linear(config.hidden_size, width, config, rngs)
        self.up_proj = Linear(config.hidden_size, width, config, rngs)
        self.down_proj = Linear(width, config.hidden_size, config, rngs)

    def __call__(self, x: jax.Array, devices: Devices) -> jax.Array:
        team = FeedForwardTeam(devices.tensor, devices.transpose)
        x = team.inputs(x)
        return team.outputs(self.down_proj(team.hidden(self.gate_proj(x), self.up_proj(x))))


def _unit_rms(x: jax.Array, eps: float) -> jax.Array:
    return x * jax.lax.rsqrt(kept("small", jnp.mean(x * x, -1)) + eps)[..., None]
