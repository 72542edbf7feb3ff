"""Grouped-query attention (GQA) with QK-norm: each group of query heads shares a KV head."""

import math
from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx

from shoal_trainers.lm.architecture import GqaSpec, ModelConfig
from shoal_trainers.lm.kernels.mask import AttentionMask
from shoal_trainers.lm.model.context import Aux, Context
from shoal_trainers.lm.model.layers import Linear, RMSNorm
from shoal_trainers.lm.model.rope import apply_rotary
from shoal_trainers.lm.parallel.collectives import Group
from shoal_trainers.lm.roles import Role


class GroupedQueryAttention(nnx.Module):
    def __init__(self, spec: GqaSpec, config: ModelConfig, rngs: nnx.Rngs) -> None:
        self.spec, self.num_heads = spec, config.num_attention_heads
        linear = partial(Linear, config=config, rngs=rngs, bias=config.attention_bias)
        q_size, kv_size = self.num_heads * spec.head_dim, spec.num_kv_heads * spec.head_dim
        self.q_proj = linear(config.hidden_size, q_size, Role.ATTENTION_HEADS)
        self.k_proj = linear(config.hidden_size, kv_size, Role.ATTENTION_SHARED)
        self.v_proj = linear(config.hidden_size, kv_size, Role.ATTENTION_SHARED)
        self.o_proj = linear(q_size, config.hidden_size, Role.ATTENTION_OUT)
        self.q_norm = RMSNorm(spec.head_dim, config, config.rms_norm_eps)
        self.k_norm = RMSNorm(spec.head_dim, config, config.rms_norm_eps)

    def __call__(self, x: jax.Array, context: Context) -> tuple[jax.Array, Aux]:
        groups, head_dim = context.groups, self.spec.head_dim
        local, query_shard = context.local_shard(groups.sequence), context.local_shard(groups.query)

        def split_heads(x: jax.Array) -> jax.Array:
            return x.reshape(*x.shape[:2], -1, head_dim)

        q = self.q_norm(split_heads(self.q_proj(groups.tensor.all_gather(x, 1))))
        q = apply_rotary(q, query_shard.rotary) * head_dim**-0.5
        k = apply_rotary(self.k_norm(split_heads(self.k_proj(x))), local.rotary)
        v = split_heads(self.v_proj(x))
        k, v = (
            self._local_kv_heads(a, groups.tensor) for a in groups.sequence.all_gather((k, v), 1)
        )
        out, _ = context.kernels.attention(q, k, v, AttentionMask(query_shard.key_range))
        return self.o_proj(out.reshape(*q.shape[:2], -1), row_parallel=groups.tensor), {}

    def _local_kv_heads(self, array: jax.Array, tensor: Group) -> jax.Array:
        """Selects the KV heads of this device's query heads. `tensor` need not divide them."""
        if tensor.size == 1:
            return array
        local_heads = self.num_heads // tensor.size
        group_size = self.num_heads // self.spec.num_kv_heads
        step = math.gcd(local_heads, group_size)
        query_heads = tensor.rank * local_heads + jnp.arange(0, local_heads, step)
        return array[:, :, query_heads // group_size]
