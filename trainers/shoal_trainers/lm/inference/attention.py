"""Attention of a few new tokens over a KV cache, with a layer's own projections.

Dimensions: t new token, s cached key, g KV head, r query head in its group, h head, c latent,
d head_dim. The layers' arrays also have a batch axis, of length 1.
"""

import jax
import jax.numpy as jnp

from shoal_trainers.lm.architecture import MlaSpec, ModelConfig, Stack
from shoal_trainers.lm.kernels.mask import MASK_VALUE
from shoal_trainers.lm.kernels.sparse.topk import topk_indices
from shoal_trainers.lm.model.context import Aux, Context
from shoal_trainers.lm.model.gqa import GroupedQueryAttention
from shoal_trainers.lm.model.mla import LatentAttention

KvCache = dict[str, jax.Array]  # one layer's, each [g, s, d]; token n of the text is at s = n


def cache_shapes(config: ModelConfig, stack: Stack, capacity: int) -> dict[str, tuple[int, ...]]:
    spec = config.attention
    shapes: dict[str, tuple[int, ...]]
    if isinstance(spec, MlaSpec):
        shapes = {"latents": (1, capacity, spec.latent_dim)}
    else:
        shapes = dict.fromkeys(("keys", "values"), (spec.num_kv_heads, capacity, spec.head_dim))
    if config.indexer and stack.indexer != "shared":
        shapes["indexer_keys"] = (1, capacity, config.indexer.head_dim)
    return shapes


class CachedAttention:
    """Stands in for a block's attention in one call, and then holds the new cache and top-k."""

    def __init__(
        self,
        layer: GroupedQueryAttention | LatentAttention,
        window: int | None,
        cache: KvCache,
        shared_topk: jax.Array | None,
    ) -> None:
        self._layer, self._window = layer, window
        self.cache = dict(cache)
        self.topk = shared_topk  # key indices [t, k], padded with -1; None selects every key

    def __call__(self, x: jax.Array, context: Context) -> tuple[jax.Array, Aux]:
        layer = self._layer
        if isinstance(layer, LatentAttention):
            out = self._latent(layer, x, context)
        else:
            out = self._grouped(layer, x, context)
        return layer.o_proj(out.reshape(*x.shape[:2], -1).astype(x.dtype)), {}

    def _grouped(self, layer: GroupedQueryAttention, x: jax.Array, context: Context) -> jax.Array:
        q = layer.queries(x, context.rotary, context.groups.tensor)[0]
        k, v = (array[0].swapaxes(0, 1) for array in layer.keys_and_values(x, context.rotary))
        self._select_topk(x, x, context)
        keys, values = self._append("keys", k, context), self._append("values", v, context)
        return self._attend(q.reshape(len(q), len(k), -1, q.shape[-1]), keys, values, context)

    def _latent(self, layer: LatentAttention, x: jax.Array, context: Context) -> jax.Array:
        """Attends in the latent space, so the cache holds no head's keys or values."""
        spec, q_latent = layer.spec, layer.query_latent(x)
        q_nope, q_rope = (part[0] for part in layer.queries(q_latent, context.rotary))
        new = jnp.concatenate(layer.compress_kv(x, context.rotary), -1)
        self._select_topk(x, q_latent, context)
        latents = self._append("latents", new, context)

        # A head's rows make its keys and then its values. Slicing them apart would copy them.
        w_kv = layer.kv_b_proj.merged_weight().reshape(q_nope.shape[1], -1, spec.kv_lora_rank)
        q_nope = jnp.pad(q_nope, [(0, 0), (0, 0), (0, spec.v_head_dim)])
        q = jnp.concatenate([_dot("thd,hdc->thc", q_nope, w_kv), q_rope], -1)
        out = self._attend(q[:, None], latents, latents, context)[:, 0, :, : spec.kv_lora_rank]
        return _dot("thc,hdc->thd", out, w_kv)[..., spec.qk_nope_head_dim :]

    def _append(self, name: str, new: jax.Array, context: Context) -> jax.Array:
        old, start = self.cache[name], context.key_range.last[0, 0]
        self.cache[name] = jax.lax.dynamic_update_slice_in_dim(old, new.astype(old.dtype), start, 1)
        return self.cache[name]

    def _select_topk(self, x: jax.Array, q_latent: jax.Array, context: Context) -> None:
        if indexer := self._layer.indexer:
            new = indexer(x, q_latent, context)
            keys, k = self._append("indexer_keys", new.keys, context), indexer.spec.topk
            if k < keys.shape[1]:
                key_range = context.key_range.within(self._window)
                tile_size = context.kernels.tile_size(keys.shape[1])
                self.topk = topk_indices(new._replace(keys=keys), key_range, k, tile_size)[0]

    def _attend(
        self, q: jax.Array, keys: jax.Array, values: jax.Array, context: Context
    ) -> jax.Array:
        """Returns [t, g, r, d]. One query gathers its keys, and several mask the others."""
        first, last = (end[0][:, None] for end in context.key_range.within(self._window))
        capacity, chosen = keys.shape[1], self.topk
        if len(q) == 1 and chosen is None and self._window and self._window < capacity:
            chosen = first + jnp.arange(self._window)
        gathers = len(q) == 1 and chosen is not None
        index = chosen[0] if gathers and chosen is not None else jnp.arange(capacity)
        mask = (first <= index) & (index <= last)
        if gathers:
            keys, values = (jnp.take(array, index, 1, mode="clip") for array in (keys, values))
        elif chosen is not None:
            selected = jnp.zeros_like(mask).at[jnp.arange(len(q))[:, None], chosen]
            mask &= selected.set(True, mode="drop", wrap_negative_indices=False)
        scores = _dot("tgrd,gsd->gtrs", q, keys)
        probs = jax.nn.softmax(jnp.where(mask[:, None], scores, MASK_VALUE))
        return _dot("gtrs,gsd->tgrd", probs, values)


def _dot(subscripts: str, a: jax.Array, b: jax.Array) -> jax.Array:
    """XLA's CPU backend cannot accumulate bfloat16 in float32 for these shapes, so cast first."""
    return jnp.einsum(subscripts, a.astype(jnp.float32), b.astype(jnp.float32))
