"""The basic layers. Their attribute names and weight shapes are those of Hugging Face's files."""

import jax
import jax.numpy as jnp
from flax import nnx

from shoal_trainers.lm.architecture import ModelConfig
from shoal_trainers.lm.parallel.collectives import Group
from shoal_trainers.lm.parallel.feed_forward import TensorParallel
from shoal_trainers.lm.parallel.groups import MeshGroups
from shoal_trainers.lm.remat import checkpoint_name
from shoal_trainers.lm.roles import Role


class Matrix(nnx.Module):
    def __init__(
        self, shape: tuple[int, ...], role: Role, config: ModelConfig, rngs: nnx.Rngs
    ) -> None:
        values = config.initializer_range * jax.random.normal(rngs.params(), shape)
        self.weight = nnx.Param(values.astype(config.param_dtype), role=role)


class Linear(Matrix):
    def __init__(
        self,
        in_features: int,
        out_features: int,
        role: Role,
        config: ModelConfig,
        rngs: nnx.Rngs,
        bias: bool = False,
    ) -> None:
        super().__init__((out_features, in_features), role, config, rngs)
        bias_role = Role.ATTENTION_HEADS_BIAS if role is Role.ATTENTION_HEADS else Role.BIAS
        self.bias = (
            nnx.Param(jnp.zeros(out_features, config.param_dtype), role=bias_role) if bias else None
        )

    def __call__(self, x: jax.Array, row_parallel: Group | None = None) -> jax.Array:
        """If `row_parallel` shards the input features, the output is reduce-scattered by token."""
        # Tokens are flattened, or XLA's CPU backend copies the output's gradient to transpose it.
        y = jnp.einsum("ti,oi->to", x.reshape(-1, x.shape[-1]), self.weight[...].astype(x.dtype))
        y = y.reshape(*x.shape[:-1], -1)
        y = checkpoint_name(row_parallel.reduce_scatter(y, 1) if row_parallel else y, "matmul")
        return y if self.bias is None else y + self.bias[...].astype(y.dtype)


class Embedding(Matrix):
    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        super().__init__((config.vocab_size, config.hidden_size), Role.EMBEDDING, config, rngs)
        self.config = config

    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = self.weight[...].astype(jnp.float32)[tokens].astype(self.config.dtype)
        if (pad := self.config.pad_token_id) is None:
            return x
        # As with PyTorch's `padding_idx`, the padding token's embedding gets no gradient.
        is_padding = tokens[..., None] == pad % self.config.vocab_size
        return jnp.where(is_padding, jax.lax.stop_gradient(x), x)


class RMSNorm(nnx.Module):
    def __init__(self, size: int, config: ModelConfig, eps: float = 1e-6) -> None:
        self.weight = nnx.Param(jnp.ones(size, config.param_dtype), role=Role.NORM)
        self.eps = eps

    def __call__(self, x: jax.Array) -> jax.Array:
        # Tokens are flattened, since XLA's CPU backend is slow to reduce over an axis of length 1.
        normed = _rms_normalize(x.reshape(-1, x.shape[-1]).astype(jnp.float32), self.eps)
        return (self.weight[...] * normed).astype(x.dtype).reshape(x.shape)


class LayerNorm(nnx.Module):
    def __init__(self, size: int, role: Role, config: ModelConfig) -> None:
        self.weight = nnx.Param(jnp.ones(size, config.param_dtype), role=role)
        self.bias = nnx.Param(jnp.zeros(size, config.param_dtype), role=role)

    def __call__(self, x: jax.Array) -> jax.Array:
        centred = x - x.mean(-1, jnp.float32, keepdims=True)
        return (self.weight[...] * _rms_normalize(centred, 1e-6) + self.bias[...]).astype(x.dtype)


class FeedForward(nnx.Module):
    def __init__(self, intermediate_size: int, config: ModelConfig, rngs: nnx.Rngs) -> None:
        self.gate_proj = Linear(config.hidden_size, intermediate_size, Role.FFN_IN, config, rngs)
        self.up_proj = Linear(config.hidden_size, intermediate_size, Role.FFN_IN, config, rngs)
        self.down_proj = Linear(intermediate_size, config.hidden_size, Role.FFN_OUT, config, rngs)

    def __call__(self, x: jax.Array, groups: MeshGroups) -> jax.Array:
        tp = TensorParallel(groups.tensor, groups.tensor_transpose)
        x = tp.gather_inputs(x)
        gate, up = tp.reduce_intermediate(self.gate_proj(x), self.up_proj(x))
        return tp.scatter_outputs(self.down_proj(swiglu(gate, up)))


def swiglu(gate: jax.Array, up: jax.Array, scale: jax.Array | float = 1) -> jax.Array:
    return (jax.nn.silu(gate) * up * scale).astype(up.dtype)


def _rms_normalize(x: jax.Array, eps: float) -> jax.Array:
    return x * jax.lax.rsqrt(checkpoint_name(jnp.mean(x * x, -1), "small") + eps)[..., None]
