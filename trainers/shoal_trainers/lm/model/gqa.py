"""Grouped-query attention (GQA): each group of query heads shares a KV head."""

import math
from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx

from shoal_trainers.lm.architecture import GqaSpec, IndexerSpec, ModelConfig
from shoal_trainers.lm.model.context import Aux, Context
from shoal_trainers.lm.model.dsa import attend_with_indexer, masked_attention, select_topk
from shoal_trainers.lm.model.indexer import Indexer
from shoal_trainers.lm.model.layers import Linear, RMSNorm
from shoal_trainers.lm.model.rope import Rotary, apply_rotary
from shoal_trainers.lm.parallel.collectives import Group
from shoal_trainers.lm.roles import Role


class GroupedQueryAttention(nnx.Module):
    def __init__(
        self, spec: GqaSpec, indexer: IndexerSpec | None, config: ModelConfig, rngs: nnx.Rngs
    ) -> None:
        self.spec, self.num_heads, hidden = spec, config.num_attention_heads, config.hidden_size
        linear = partial(Linear, config=config, rngs=rngs, bias=spec.qkv_bias)
        norm = partial(RMSNorm, config=config, eps=config.rms_norm_eps)
        q_size, kv_size = self.num_heads * spec.head_dim, spec.num_kv_heads * spec.head_dim
        self.q_proj = linear(hidden, q_size, Role.ATTENTION_HEADS)
        self.k_proj = linear(hidden, kv_size, Role.ATTENTION_SHARED)
        self.v_proj = linear(hidden, kv_size, Role.ATTENTION_SHARED)
        self.o_proj = linear(q_size, hidden, Role.ATTENTION_OUT, bias=spec.output_bias)
        if spec.qk_norm == "head":
            self.q_norm, self.k_norm = norm(spec.head_dim), norm(spec.head_dim)
        elif spec.qk_norm == "projection":
            self.q_norm, self.k_norm = norm(q_size, role=Role.ATTENTION_HEADS_NORM), norm(kv_size)
        self.indexer = Indexer(indexer, hidden, config, rngs) if indexer else None

    def __call__(self, x: jax.Array, context: Context) -> tuple[jax.Array, Aux]:
        groups = context.groups
        local, query_shard = context.local_shard(groups.sequence), context.local_shard(groups.query)
        q = self.queries(groups.tensor.all_gather(x, 1), query_shard.rotary, groups.tensor)
        kv = groups.whole_sequences(self.keys_and_values(x, local.rotary))
        k, v = (self._local_kv_heads(array, groups.tensor) for array in kv)
        topk = None
        if indexer := self.indexer:
            topk = select_topk(indexer(x, x, local), indexer.spec.topk, context, can_gather=False)
        attend = partial(masked_attention, q, k, v, context=context)
        out, aux = attend_with_indexer(attend, topk, context)
        return self.o_proj(out.reshape(*q.shape[:2], -1), row_parallel=groups.tensor), aux

    def queries(self, x: jax.Array, rotary: Rotary, tensor: Group) -> jax.Array:
        """Returns the scaled queries of this device's heads, [batch, token, head, head_dim]."""
        q = self._heads(self.q_proj(x), self.q_norm if self.spec.qk_norm else None, tensor)
        return apply_rotary(q, rotary) * self.spec.softmax_scale

    def keys_and_values(self, x: jax.Array, rotary: Rotary) -> tuple[jax.Array, jax.Array]:
        k = self._heads(self.k_proj(x), self.k_norm if self.spec.qk_norm else None, Group())
        return apply_rotary(k, rotary), self._heads(self.v_proj(x), None, Group())

    def _heads(self, x: jax.Array, norm: RMSNorm | None, shards: Group) -> jax.Array:
        """Splits a projection into heads, with any QK-norm and clipping."""
        spec, shape = self.spec, (*x.shape[:2], -1, self.spec.head_dim)
        if norm:
            x = norm(x.reshape(shape)) if spec.qk_norm == "head" else norm(x, shards)
        if spec.clip_qkv:
            x = jnp.clip(x, -spec.clip_qkv, spec.clip_qkv)
        return x.reshape(shape)

    def _local_kv_heads(self, array: jax.Array, tensor: Group) -> jax.Array:
        """Selects the KV heads of this device's query heads. `tensor` need not divide them."""
        if tensor.size == 1:
            return array
        local_heads = self.num_heads // tensor.size
        group_size = self.num_heads // self.spec.num_kv_heads
        step = math.gcd(local_heads, group_size)
        query_heads = tensor.rank * local_heads + jnp.arange(0, local_heads, step)
        return array[:, :, query_heads // group_size]
