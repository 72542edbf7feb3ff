"""Small layers whose attributes and shapes are those of Hugging Face's files."""

import jax
import jax.numpy as jnp
from flax import nnx

from shoal_trainers.moe.config import ModelConfig
from shoal_trainers.moe.sharding import by_row, gathered


class Matrix(nnx.Module):
    def __init__(self, shape: tuple[int, ...], config: ModelConfig, rngs: nnx.Rngs) -> None:
        values = config.initializer_range * jax.random.normal(rngs.params(), shape)
        self.weight = nnx.Param(values.astype(config.param_dtype))

    def whole(self, dtype: jax.typing.DTypeLike) -> jax.Array:
        return gathered(self.weight[...].astype(dtype))


class Linear(Matrix):
    def __init__(
        self, inputs: int, outputs: int, config: ModelConfig, rngs: nnx.Rngs, bias: bool = False
    ) -> None:
        super().__init__((outputs, inputs), config, rngs)
        self.bias = nnx.Param(jnp.zeros(outputs, config.param_dtype)) if bias else None

    def __call__(self, x: jax.Array) -> jax.Array:
        y = jnp.einsum("...i,oi->...o", x, self.whole(x.dtype))
        return y if self.bias is None else y + self.bias[...].astype(y.dtype)


class Embedding(Matrix):
    def __call__(self, tokens: jax.Array) -> jax.Array:
        # Float32, because the gradient adds up one row for each occurrence of a token.
        return self.whole(jnp.float32).at[tokens].get(out_sharding=by_row())


class RMSNorm(nnx.Module):
    def __init__(self, size: int, config: ModelConfig, eps: float = 1e-6) -> None:
        self.weight = nnx.Param(jnp.ones(size, config.param_dtype))
        self.eps = eps

    def __call__(self, x: jax.Array) -> jax.Array:
        return (self.weight[...] * _unit_rms(x.astype(jnp.float32), self.eps)).astype(x.dtype)


class LayerNorm(nnx.Module):
    def __init__(self, size: int, config: ModelConfig) -> None:
        self.weight = nnx.Param(jnp.ones(size, config.param_dtype))
        self.bias = nnx.Param(jnp.zeros(size, config.param_dtype))

    def __call__(self, x: jax.Array) -> jax.Array:
        centred = x - x.mean(-1, jnp.float32, keepdims=True)
        return (self.weight[...] * _unit_rms(centred, 1e-6) + self.bias[...]).astype(x.dtype)


class FeedForward(nnx.Module):
    def __init__(self, width: int, config: ModelConfig, rngs: nnx.Rngs) -> None:
        self.gate_proj = Linear(config.hidden_size, width, config, rngs)
        self.up_proj = Linear(config.hidden_size, width, config, rngs)
        self.down_proj = Linear(width, config.hidden_size, config, rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.down_proj(jax.nn.silu(self.gate_proj(x)) * self.up_proj(x))


def _unit_rms(x: jax.Array, eps: float) -> jax.Array:
    return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + eps)
