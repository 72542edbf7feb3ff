"""Multi-head latent attention (MLA; DeepSeek-V2), dense or over the indexer's top-k keys.

Dimensions: b batch, t token, h head, c latent, d head_dim.
"""

from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx

from shoal_trainers.lm.architecture import IndexerSpec, MlaSpec, ModelConfig
from shoal_trainers.lm.kernels.sparse.kl_loss import gathered_kl_loss
from shoal_trainers.lm.kernels.sparse.max_logits import gathered_max_logits
from shoal_trainers.lm.kernels.sparse.scores import IndexerProjections
from shoal_trainers.lm.kernels.sparse.topk import TopK
from shoal_trainers.lm.model import rope
from shoal_trainers.lm.model.context import Aux, Context
from shoal_trainers.lm.model.dsa import (
    AttentionOutput,
    attend_with_indexer,
    masked_attention,
    select_topk,
)
from shoal_trainers.lm.model.indexer import Indexer
from shoal_trainers.lm.model.layers import Linear, RMSNorm
from shoal_trainers.lm.roles import Role

Parts = tuple[jax.Array, jax.Array]  # the features without RoPE ("nope"), and those with it


class LatentAttention(nnx.Module):
    def __init__(
        self, spec: MlaSpec, indexer: IndexerSpec | None, config: ModelConfig, rngs: nnx.Rngs
    ) -> None:
        self.spec, self.softmax_scale = spec, spec.qk_head_dim**-0.5 * rope.softmax_mscale(config)
        hidden, heads, bias = config.hidden_size, config.num_attention_heads, spec.bias
        shared = partial(Linear, role=Role.ATTENTION_SHARED, config=config, rngs=rngs, bias=bias)
        per_head = partial(Linear, role=Role.ATTENTION_HEADS, config=config, rngs=rngs)
        q_latent_size = spec.q_lora_rank or hidden
        if spec.q_lora_rank:
            self.q_a_proj = shared(hidden, q_latent_size)
            self.q_a_layernorm = RMSNorm(q_latent_size, config)
            self.q_b_proj = per_head(q_latent_size, heads * spec.qk_head_dim)
        else:
            self.q_proj = per_head(hidden, heads * spec.qk_head_dim)
        self.kv_a_proj_with_mqa = shared(hidden, spec.latent_dim)
        self.kv_a_layernorm = RMSNorm(spec.kv_lora_rank, config)
        kv_size = heads * (spec.qk_nope_head_dim + spec.v_head_dim)
        self.kv_b_proj = per_head(spec.kv_lora_rank, kv_size)
        self.o_proj = Linear(
            heads * spec.v_head_dim, hidden, Role.ATTENTION_OUT, config, rngs, bias
        )
        self.indexer = Indexer(indexer, q_latent_size, config, rngs) if indexer else None

    def __call__(self, x: jax.Array, context: Context) -> tuple[jax.Array, Aux]:
        groups = context.groups
        local, query_shard = context.local_shard(groups.sequence), context.local_shard(groups.query)
        q_latent = self.query_latent(x)
        q = self.queries(groups.tensor.all_gather(q_latent, 1), query_shard.rotary)
        kv = groups.whole_sequences(self.compress_kv(x, local.rotary))
        topk = context.shared_topk
        if indexer := self.indexer:
            projections = indexer(x, q_latent, local)
            topk = select_topk(projections, indexer.spec.topk, context, can_gather=True)

        def attend(topk: TopK | None) -> AttentionOutput:
            if topk and topk.indices is not None:
                return self._absorbed_attention(q, kv, topk.indices, context)
            return masked_attention(*self._expand(q, kv), topk, context)

        out, aux = attend_with_indexer(attend, topk, context)
        return self.o_proj(out.reshape(*out.shape[:2], -1), row_parallel=groups.tensor), aux

    def query_latent(self, x: jax.Array) -> jax.Array:
        return self.q_a_layernorm(self.q_a_proj(x)) if self.spec.q_lora_rank else x

    def queries(self, q_latent: jax.Array, rotary: rope.Rotary) -> Parts:
        q = self.q_b_proj(q_latent) if self.spec.q_lora_rank else self.q_proj(q_latent)
        q = q.reshape(*q.shape[:2], -1, self.spec.qk_head_dim) * self.softmax_scale
        q_nope, q_rope = jnp.split(q, [self.spec.qk_nope_head_dim], -1)
        return q_nope, self._apply_rotary(q_rope, rotary)

    def compress_kv(self, x: jax.Array, rotary: rope.Rotary) -> Parts:
        kv_latent, k_rope = jnp.split(self.kv_a_proj_with_mqa(x), [self.spec.kv_lora_rank], -1)
        return self.kv_a_layernorm(kv_latent), self._apply_rotary(k_rope, rotary)

    def _apply_rotary(self, x: jax.Array, rotary: rope.Rotary) -> jax.Array:
        apply = rope.apply_rotary_interleaved if self.spec.rope_interleave else rope.apply_rotary
        return apply(x, rotary)

    def _expand(self, q: Parts, kv: Parts) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Returns each head's queries, keys and values: MLA's multi-head (MHA) form."""
        (kv_latent, k_rope), heads = kv, q[0].shape[2]
        per_head = self.kv_b_proj(kv_latent).reshape(*kv_latent.shape[:2], heads, -1)
        k_nope, v = jnp.split(per_head, [self.spec.qk_nope_head_dim], -1)
        return _concat(*q), _concat(k_nope, jnp.repeat(k_rope[:, :, None], heads, 2)), v

    def _absorbed_attention(
        self, q: Parts, kv: Parts, indices: jax.Array, context: Context
    ) -> AttentionOutput:
        """Attends in the latent space, MLA's MQA form, so one gather of keys serves all heads."""
        (q_nope, q_rope), kv_rank, kernels = q, self.spec.kv_lora_rank, context.kernels
        tensor, local = context.groups.tensor, context.local_shard(context.groups.sequence)
        chunk_size = kernels.gather_chunk_size

        w_kv = self.kv_b_proj.merged_weight().reshape(q_nope.shape[2], -1, kv_rank)
        w_uk, w_uv = jnp.split(w_kv, [self.spec.qk_nope_head_dim], 1)
        q_absorbed = _concat(jnp.einsum("bthd,hdc->bthc", q_nope, w_uk), q_rope)
        latents, all_indices = _concat(*kv), tensor.all_gather(indices, 1)
        out, lse, probs = kernels.gathered_attention(q_absorbed, latents, all_indices, kv_rank)
        out = jnp.einsum("bthc,hdc->bthd", out, w_uv)

        def kl_loss(student: IndexerProjections) -> jax.Array:
            target = tensor.reduce_scatter(jax.lax.stop_gradient(probs), 1) / tensor.size
            return gathered_kl_loss(student, target, indices, local.token_mask, chunk_size)

        token_mask = context.local_shard(context.groups.query).token_mask
        inputs = *jax.lax.stop_gradient((q_absorbed, latents)), all_indices, token_mask, chunk_size
        return AttentionOutput(out, lse, kl_loss, partial(gathered_max_logits, *inputs))


def _concat(nope: jax.Array, with_rope: jax.Array) -> jax.Array:
    return jnp.concatenate([nope, with_rope], -1)
