"""Multi-head latent attention (MLA), dense or over the indexer's choice of keys.

Dimensions: b row, t token, h head, c latent, d head size.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from shoal_trainers.lm.config import DeepseekConfig
from shoal_trainers.lm.kernels.sparse.attention import gathered_attention
from shoal_trainers.lm.kernels.sparse.kl_loss import blocked_divergence, gathered_divergence
from shoal_trainers.lm.kernels.sparse.topk import Index, choose_bits, choose_places
from shoal_trainers.lm.kernels.tiles import Sight
from shoal_trainers.lm.model import rope
from shoal_trainers.lm.model.context import Context, Readings
from shoal_trainers.lm.model.indexer import Indexer
from shoal_trainers.lm.model.layers import Linear, RMSNorm

Parts = tuple[jax.Array, jax.Array]  # content, and the entries that RoPE turns


class Attended(NamedTuple):
    heads: jax.Array
    log_sums: jax.Array  # of each softmax
    teach: Callable[[Index], jax.Array]  # gives an indexer's loss against this attention
    readings: Readings  # `chosen`, as places or as bits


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
        index = self.indexer(x, query_latent, own) if self.indexer else None

        attended = self._attend(queries, keys, index if context.sparse else None, context)
        readings = attended.readings
        if index and "indexer" in context.wanted:
            readings["indexer"] = attended.teach(index)[:, None]
        if index and "recall" in context.wanted:
            other = self._attend(queries, keys, None if context.sparse else index, context)
            sparse, dense = (attended, other) if context.sparse else (other, attended)
            # The chosen keys' share of a dense softmax is the ratio of the two softmaxes' sums.
            share = jnp.exp(sparse.log_sums - dense.log_sums).mean(-1)
            readings["recall"] = tensor.sum_scatter(share, 1) / tensor.size
        heads = attended.heads.reshape(*attended.heads.shape[:2], -1)
        return self.o_proj(heads, split_over=tensor), readings

    def _attend(
        self, queries: Parts, keys: Parts, index: Index | None, context: Context
    ) -> Attended:
        """To the keys that `index` chooses, or to all."""
        gathers = context.kernels.gathers(keys[0].shape[1], self.config.indexer_topk)
        if index and gathers:
            return self._attend_to_gathered(queries, keys, index, context)
        return self._attend_in_tiles(queries, keys, index, context)

    def _attend_to_gathered(
        self, queries: Parts, keys: Parts, index: Index, context: Context
    ) -> Attended:
        c, kernels, tensor = self.config, context.kernels, context.devices.tensor
        own, size = context.shared_by(context.devices.sequence), kernels.gathered_queries
        chosen = choose_places(index, own.span, c.indexer_topk, kernels.tile(keys[0].shape[1]))
        q, to_values = self._absorb(queries)
        mixed, log_sums, p = gathered_attention(q, _join(*keys), tensor.gather(chosen, 1), size)
        heads = jnp.einsum("bthc,hdc->bthd", mixed[..., : c.kv_lora_rank], to_values)

        def teach(index: Index) -> jax.Array:
            target = tensor.sum_scatter(jax.lax.stop_gradient(p), 1) / tensor.size
            return gathered_divergence(index, target, chosen, own.real, size)

        return Attended(heads, log_sums, teach, {"chosen": chosen})

    def _attend_in_tiles(
        self, queries: Parts, keys: Parts, index: Index | None, context: Context
    ) -> Attended:
        devices, tensor, topk = context.devices, context.devices.tensor, self.config.indexer_topk
        q, k, v = self._expand(queries, keys)
        asking, tile = context.shared_by(devices.queries), context.kernels.tile(k.shape[1])
        sight, readings = Sight(asking.span), {}
        if index and topk < k.shape[1]:
            bits = choose_bits(index, context.shared_by(devices.sequence).span, topk, tile)
            sight, readings = Sight(asking.span, tensor.gather(bits, 1)), {"chosen": bits}
        heads, log_sums = context.kernels.attention(q, k, v, sight)

        def teach(index: Index) -> jax.Array:
            pupil = Index(*tensor.gather((index.queries, index.weights), 1), index.keys)
            loss = blocked_divergence(pupil, (q, k, log_sums), sight, asking.real, tensor, tile)
            return loss / tensor.size  # each of them has the whole

        return Attended(heads, log_sums, teach, readings)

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
