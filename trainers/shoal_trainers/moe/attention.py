"""Multi-head latent attention (MLA), dense or over the indexer's choice of keys.

Dimensions: b row, t token, h head, c latent, d head size.
"""

from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx

from shoal_trainers.moe import rope
from shoal_trainers.moe.config import ModelConfig
from shoal_trainers.moe.context import Context, Readings
from shoal_trainers.moe.indexer import Indexer
from shoal_trainers.moe.kernels import attention as kernels
from shoal_trainers.moe.layers import Linear, RMSNorm
from shoal_trainers.moe.sharding import on_each_device


class LatentAttention(nnx.Module):
    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        self.config = c = config
        linear, heads = partial(Linear, config=c, rngs=rngs), c.num_attention_heads
        self.q_a_proj = linear(c.hidden_size, c.q_lora_rank, bias=c.attention_bias)
        self.q_a_layernorm = RMSNorm(c.q_lora_rank, c)
        self.q_b_proj = linear(c.q_lora_rank, heads * (c.qk_nope_head_dim + c.qk_rope_head_dim))
        self.kv_a_proj_with_mqa = linear(
            c.hidden_size, c.kv_lora_rank + c.qk_rope_head_dim, bias=c.attention_bias
        )
        self.kv_a_layernorm = RMSNorm(c.kv_lora_rank, c)
        self.kv_b_proj = linear(c.kv_lora_rank, heads * (c.qk_nope_head_dim + c.v_head_dim))
        self.o_proj = linear(heads * c.v_head_dim, c.hidden_size, bias=c.attention_bias)
        self.indexer = Indexer(c, rngs) if c.use_indexer else None

    def __call__(self, x: jax.Array, context: Context) -> tuple[jax.Array, Readings]:
        c, rotation = self.config, context.rotation
        query_latent = self.q_a_layernorm(self.q_a_proj(x))
        q = self.q_b_proj(query_latent).reshape(*x.shape[:2], c.num_attention_heads, -1)
        q_content, q_position = jnp.split(q * rope.softmax_scale(c), [c.qk_nope_head_dim], -1)
        latent, k_position = jnp.split(self.kv_a_proj_with_mqa(x), [c.kv_lora_rank], -1)
        queries = q_content, rotation.interleaved(q_position)
        keys = self.kv_a_layernorm(latent), rotation.interleaved(k_position)

        readings, index = {}, None
        if self.indexer and (context.sparse or context.wanted & {"indexer", "recall"}):
            index = self.indexer(x, query_latent, rotation)
        if index and (context.sparse or "recall" in context.wanted):
            choose = on_each_device(partial(kernels.choose_keys, topk=c.indexer_topk))
            chosen = readings["chosen"] = choose(index, context.segments)
        if "recall" in context.wanted:
            q, k, _ = self._expand(*queries, *keys)
            readings["recall"] = on_each_device(kernels.recall)(q, k, context.segments, chosen)

        pupil = index if "indexer" in context.wanted else None
        if context.sparse:
            heads, divergence = self._attend_sparsely(*queries, *keys, chosen, pupil)
        else:
            attend = on_each_device(kernels.dense_attention)
            heads, divergence = attend(*self._expand(*queries, *keys), context.segments, pupil)
        if divergence is not None:
            readings["indexer"] = divergence
        return self.o_proj(heads.reshape(*x.shape[:2], -1)), readings

    def _expand(
        self, q_content: jax.Array, q_position: jax.Array, latent: jax.Array, k_position: jax.Array
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Queries, keys and values for each head."""
        per_head = self.kv_b_proj(latent).reshape(*q_content.shape[:3], -1)
        k_content, v = jnp.split(per_head, [self.config.qk_nope_head_dim], -1)
        k_position = jnp.broadcast_to(k_position[:, :, None], q_position.shape)
        return _join(q_content, q_position), _join(k_content, k_position), v

    def _attend_sparsely(
        self,
        q_content: jax.Array,
        q_position: jax.Array,
        latent: jax.Array,
        k_position: jax.Array,
        chosen: jax.Array,
        pupil: kernels.Index | None,
    ) -> tuple[jax.Array, jax.Array | None]:
        """MLA's absorbed form: queries go into the latent space, so one gather serves all heads."""
        c = self.config
        up = self.kv_b_proj.whole(latent.dtype).reshape(c.num_attention_heads, -1, c.kv_lora_rank)
        to_keys, to_values = jnp.split(up, [c.qk_nope_head_dim], 1)
        q = _join(jnp.einsum("bthd,hdc->bthc", q_content, to_keys), q_position)
        attend = on_each_device(kernels.sparse_attention)
        mixed, divergence = attend(q, _join(latent, k_position), chosen, pupil)
        return jnp.einsum("bthc,hdc->bthd", mixed[..., : c.kv_lora_rank], to_values), divergence


def _join(content: jax.Array, position: jax.Array) -> jax.Array:
    return jnp.concatenate([content, position], -1)
