"""The basic layers. Their attribute names and weight shapes are those of Hugging Face's files."""

from functools import partial, reduce

import jax
import jax.numpy as jnp
from flax import nnx

from shoal_trainers.lm.architecture import ModelConfig
from shoal_trainers.lm.model_blocks import Lora
from shoal_trainers.lm.parallel.collectives import Group
from shoal_trainers.lm.parallel.feed_forward import TensorParallel
from shoal_trainers.lm.parallel.groups import MeshGroups
from shoal_trainers.lm.remat import checkpoint_name
from shoal_trainers.lm.roles import Role

_UNSHARDED = Group()
_BIAS_ROLES = {Role.ATTENTION_HEADS: Role.ATTENTION_HEADS_BIAS, Role.FFN_IN: Role.FFN_IN_BIAS}


class Matrix(nnx.Module):
    def __init__(
        self, shape: tuple[int, ...], role: Role, config: ModelConfig, rngs: nnx.Rngs
    ) -> None:
        values = config.initializer_range * jax.random.normal(rngs.params(), shape)
        self.weight = nnx.Param(values.astype(config.param_dtype), role=role)


class Projection(Matrix):
    """A matrix [..., out, in] that LoRA can adapt, to `weight + lora_scale * B @ A`."""

    lora_scale = 0.0  # zero until there is an adapter

    def add_adapter(self, lora: Lora, rngs: nnx.Rngs) -> None:
        """Initialises it as PEFT does. It stays float32, so that small updates are not lost."""
        *experts, outputs, inputs = self.weight.shape
        bound, role = inputs**-0.5, self.weight.role
        a = jax.random.uniform(rngs.params(), (*experts, lora.rank, inputs), float, -bound, bound)
        b = jnp.zeros((*experts, outputs, lora.rank))
        self.lora_A, self.lora_B = (nnx.Dict(weight=nnx.Param(v, role=role)) for v in (a, b))
        self.lora_scale = lora.scale

    def adapter(self) -> tuple[jax.Array, jax.Array] | None:
        """Returns LoRA's factors, with its scale folded into B."""
        if not self.lora_scale:
            return None
        return self.lora_A.weight[...], self.lora_scale * self.lora_B.weight[...]

    def merged_weight(self) -> jax.Array:
        weight, adapter = self.weight[...], self.adapter()
        return weight + (adapter[1] @ adapter[0]).astype(weight.dtype) if adapter else weight


class Linear(Projection):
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
        zeros = jnp.zeros(out_features, config.param_dtype)
        self.bias = nnx.Param(zeros, role=_BIAS_ROLES.get(role, Role.BIAS)) if bias else None

    def __call__(self, x: jax.Array, row_parallel: Group | None = None) -> jax.Array:
        return self.add_bias(self.matmul(x, row_parallel))

    def matmul(self, x: jax.Array, row_parallel: Group | None = None) -> jax.Array:
        """If `row_parallel` shards the input features, the output is reduce-scattered by token."""

        def project(rows: jax.Array, matrix: jax.Array) -> jax.Array:
            return jnp.einsum("ti,oi->to", rows, matrix.astype(rows.dtype))

        # Tokens are flattened, or XLA's CPU backend copies the output's gradient to transpose it.
        rows = x.reshape(-1, x.shape[-1])
        y = project(rows, self.weight[...])
        if adapter := self.adapter():
            y += reduce(project, adapter, rows)
        y = y.reshape(*x.shape[:-1], -1)
        return checkpoint_name(row_parallel.reduce_scatter(y, 1) if row_parallel else y, "matmul")

    def add_bias(self, y: jax.Array) -> jax.Array:
        return y if self.bias is None else y + self.bias[...].astype(y.dtype)


class Embedding(Matrix):
    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        super().__init__((config.vocab_size, config.hidden_size), Role.EMBEDDING, config, rngs)
        self.config = config

    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = self.weight[...].astype(jnp.float32)[tokens] * self.config.multipliers.embedding
        x = x.astype(self.config.dtype)
        if (pad := self.config.pad_token_id) is None:
            return x
        # As with PyTorch's `padding_idx`, the padding token's embedding gets no gradient.
        is_padding = tokens[..., None] == pad % self.config.vocab_size
        return jnp.where(is_padding, jax.lax.stop_gradient(x), x)


class RMSNorm(nnx.Module):
    def __init__(
        self, size: int, config: ModelConfig, eps: float = 1e-6, role: Role = Role.NORM
    ) -> None:
        self.weight = nnx.Param(jnp.ones(size, config.param_dtype), role=role)
        self.eps = eps

    def __call__(self, x: jax.Array, shards: Group = _UNSHARDED) -> jax.Array:
        """`shards` is the group, if any, over which the features are sharded."""
        # Tokens are flattened, since XLA's CPU backend is slow to reduce over an axis of length 1.
        normed = _rms_normalize(x.reshape(-1, x.shape[-1]).astype(jnp.float32), self.eps, shards)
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
        linear = partial(Linear, config=config, rngs=rngs, bias=config.feed_forward_bias)
        self.gate_proj = linear(config.hidden_size, intermediate_size, Role.FFN_IN)
        self.up_proj = linear(config.hidden_size, intermediate_size, Role.FFN_IN)
        self.down_proj = linear(intermediate_size, config.hidden_size, Role.FFN_OUT)

    def __call__(self, x: jax.Array, groups: MeshGroups) -> jax.Array:
        # A bias waits until the partial sums of its matmul have been added up.
        tp = TensorParallel(groups.tensor, groups.tensor_transpose)
        x = tp.gather_inputs(x)
        gate, up = tp.reduce_intermediate(self.gate_proj.matmul(x), self.up_proj.matmul(x))
        hidden = swiglu(self.gate_proj.add_bias(gate), self.up_proj.add_bias(up))
        return self.down_proj.add_bias(tp.scatter_outputs(self.down_proj.matmul(hidden)))


def swiglu(gate: jax.Array, up: jax.Array, scale: jax.Array | float = 1) -> jax.Array:
    return (jax.nn.silu(gate) * up * scale).astype(up.dtype)


def _rms_normalize(x: jax.Array, eps: float, shards: Group = _UNSHARDED) -> jax.Array:
    mean_square = checkpoint_name(shards.pmean(jnp.mean(x * x, -1)), "small")
    return x * jax.lax.rsqrt(mean_square + eps)[..., None]
