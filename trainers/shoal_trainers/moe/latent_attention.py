"""Multi-head latent attention (MLA), dense or over the indexer's choice of keys.

Dimensions: b row, t token, h head, c latent, d head size.
"""

from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx

from shoal_trainers.moe import rope
from shoal_trainers.moe.config import DeepseekConfig
from shoal_trainers.moe.context import Context, Readings
from shoal_trainers.moe.indexer import Indexer
from shoal_trainers.moe.kernels import attention as kernels
from shoal_trainers.moe.layers import Linear, RMSNorm

Parts = tuple[jax.Array, jax.Array]  # content, and the entries that RoPE turns


class LatentAttention(nnx.Module):
    def __init__(self, config: DeepseekConfig, rngs: nnx.Rngs) -> None:
        self.config = c = config
        linear, heads = partial(Linear, config=c, rngs=rngs), c.num_attention_heads
        query_size = heads * (c.qk_nope_head_dim + c.qk_rope_head_dim)
        if c.q_lora_rank:
            self.q_a_proj = linear(c.hidden_size, c.q_lora_rank, bias=c.attention_bias)
            self.q_a_layernorm = RMSNorm(c.q_lora_rank, c)
            self.q_b_proj = linear(c.q_lora_rank, query_size)
        else:
            self.q_proj = linear(c.hidden_size, query_size)
        self.kv_a_proj_with_mqa = linear(
            c.hidden_size, c.kv_lora_rank + c.qk_rope_head_dim, bias=c.attention_bias
        )
        self.kv_a_layernorm = RMSNorm(c.kv_lora_rank, c)
        self.kv_b_proj = linear(c.kv_lora_rank, heads * (c.qk_nope_head_dim + c.v_head_dim))
        self.o_proj = linear(heads * c.v_head_dim, c.hidden_size, bias=c.attention_bias)
        self.indexer = Indexer(c, rngs) if c.use_indexer else None

    def __call__(self, x: jax.Array, context: Context) -> tuple[jax.Array, Readings]:
        c, devices, tensor = self.config, context.devices, context.devices.tensor
        own, asking = context.shared_by(devices.sequence), context.shared_by(devices.queries)
        query_latent = self.q_a_layernorm(self.q_a_proj(x)) if c.q_lora_rank else x
        queries = self._queries(tensor.gather(query_latent, 1), asking.rotation)
        keys = devices.sequence.gather(self._keys(x, own.rotation), 1)

        readings, pupil = {}, None
        if self.indexer and (context.sparse or context.wanted & {"indexer", "recall"}):
            index = self.indexer(x, query_latent, own)
            if context.sparse or "recall" in context.wanted:
                readings["chosen"] = kernels.choose_keys(index, own.span, c.indexer_topk)
                chosen = tensor.gather(readings["chosen"], 1)
            if "indexer" in context.wanted:
                pupil = kernels.Index(*tensor.gather((index.queries, index.weights), 1), index.keys)
        if "recall" in context.wanted:
            q, k, _ = self._expand(queries, keys)
            recall = kernels.recall(q, k, asking.span, chosen)
            readings["recall"] = tensor.sum_scatter(recall, 1) / tensor.size

        if context.sparse:
            q, to_values = self._absorb(queries)
            mixed, divergence = kernels.sparse_attention(q, _join(*keys), chosen, pupil, tensor)
            heads = jnp.einsum("bthc,hdc->bthd", mixed[..., : c.kv_lora_rank], to_values)
        else:
            q, k, v = self._expand(queries, keys)
            heads, divergence = kernels.dense_attention(q, k, v, asking.span, pupil, tensor)
        if divergence is not None:
            readings["indexer"] = tensor.own(divergence, 1)
        return self.o_proj(heads.reshape(*heads.shape[:2], -1), split_over=tensor), readings

    def _queries(self, latent: jax.Array, rotation: rope.Rotation) -> Parts:
        c = self.config
        q = self.q_b_proj(latent) if c.q_lora_rank else self.q_proj(latent)
        q = q.reshape(*q.shape[:2], -1, c.qk_nope_head_dim + c.qk_rope_head_dim)
        content, position = jnp.split(q * rope.softmax_scale(c), [c.qk_nope_head_dim], -1)
        return content, self._turn(position, rotation)

    def _keys(self, x: jax.Array, rotation: rope.Rotation) -> Parts:
        latent, position = jnp.split(self.kv_a_proj_with_mqa(x), [self.config.kv_lora_rank], -1)
        return self.kv_a_layernorm(latent), self._turn(position, rotation)

    def _turn(self, x: jax.Array, rotation: rope.Rotation) -> jax.Array:
        return rotation.interleaved(x) if self.config.rope_interleave else rotation.half_split(x)

    def _expand(self, queries: Parts, keys: Parts) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Queries, keys and values for each head."""
        (latent, position), heads = keys, queries[0].shape[2]
        per_head = self.kv_b_proj(latent).reshape(*latent.shape[:2], heads, -1)
        content, v = jnp.split(per_head, [self.config.qk_nope_head_dim], -1)
        return _join(*queries), _join(content, jnp.repeat(position[:, :, None], heads, 2)), v

    def _absorb(self, queries: Parts) -> tuple[jax.Array, jax.Array]:
        """Takes queries into the latent space, where one gather of keys serves all heads."""
        c, (content, position) = self.config, queries
        up = self.kv_b_proj.weight[...].reshape(content.shape[2], -1, c.kv_lora_rank)
        to_keys, to_values = jnp.split(up, [c.qk_nope_head_dim], 1)
        return _join(jnp.einsum("bthd,hdc->bthc", content, to_keys), position), to_values


def _join(content: jax.Array, position: jax.Array) -> jax.Array:
    return jnp.concatenate([content, position], -1)
