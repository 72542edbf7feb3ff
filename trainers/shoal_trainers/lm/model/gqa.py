"""Qwen3's attention: groups of query heads share a key head, and both are normalised."""

import math
from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx

from shoal_trainers.lm.config import Qwen3Config
from shoal_trainers.lm.kernels.tiles import Sight
from shoal_trainers.lm.model.context import Context, Readings
from shoal_trainers.lm.model.layers import Linear, RMSNorm
from shoal_trainers.lm.parallel.collectives import Group


class GroupedQueryAttention(nnx.Module):
    def __init__(self, config: Qwen3Config, rngs: nnx.Rngs) -> None:
        self.config = c = config
        linear = partial(Linear, config=c, rngs=rngs, bias=c.attention_bias)
        self.q_proj = linear(c.hidden_size, c.num_attention_heads * c.rope_dim)
        self.k_proj = linear(c.hidden_size, c.num_key_value_heads * c.rope_dim)
        self.v_proj = linear(c.hidden_size, c.num_key_value_heads * c.rope_dim)
        self.o_proj = linear(c.num_attention_heads * c.rope_dim, c.hidden_size)
        self.q_norm = RMSNorm(c.rope_dim, c, c.rms_norm_eps)
        self.k_norm = RMSNorm(c.rope_dim, c, c.rms_norm_eps)

    def __call__(self, x: jax.Array, context: Context) -> tuple[jax.Array, Readings]:
        devices, size = context.devices, self.config.rope_dim
        own, asking = context.shared_by(devices.sequence), context.shared_by(devices.queries)

        def by_head(x: jax.Array) -> jax.Array:
            return x.reshape(*x.shape[:2], -1, size)

        q = self.q_norm(by_head(self.q_proj(devices.tensor.gather(x, 1))))
        q = asking.rotation.half_split(q) * size**-0.5
        k, v = (
            own.rotation.half_split(self.k_norm(by_head(self.k_proj(x)))),
            by_head(self.v_proj(x)),
        )
        k, v = (self._for_own_heads(a, devices.tensor) for a in devices.sequence.gather((k, v), 1))
        heads, _ = context.kernels.attention(q, k, v, Sight(asking.span))
        return self.o_proj(heads.reshape(*q.shape[:2], -1), split_over=devices.tensor), {}

    def _for_own_heads(self, array: jax.Array, tensor: Group) -> jax.Array:
        """The key heads behind this device's query heads. The group need not divide them."""
        if tensor.size == 1:
            return array
        heads = self.config.num_attention_heads
        own, sharing = heads // tensor.size, heads // self.config.num_key_value_heads
        queries = tensor.index * own + jnp.arange(0, own, math.gcd(own, sharing))
        return array[:, :, queries // sharing]
