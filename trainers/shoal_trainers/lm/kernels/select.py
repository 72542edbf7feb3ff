"""Selects kernels and tile sizes by accelerator and by shape.

Pallas is slow to import, so its kernels are imported where they are used.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from shoal_trainers.lm.kernels.attention import flash_xla
from shoal_trainers.lm.kernels.gmm.permute import ExpertFn, grouped_experts
from shoal_trainers.lm.kernels.gmm.xla import tiled_experts
from shoal_trainers.lm.kernels.mask import AttentionMask, KeyRange
from shoal_trainers.lm.kernels.sparse.attention import gathered_attention
from shoal_trainers.lm.kernels.sparse.scores import IndexerProjections, tiled_scores
from shoal_trainers.lm.kernels.sparse.topk import highest_indices

DispatchMethod = Literal["ring", "padded", "ragged"]

# Gathering keys is faster than masking them once a sequence is this many times top-k.
_GATHER_RATIO = 6


@dataclass(frozen=True)
class Kernels:
    accelerator: str = "cpu"
    ring_of_experts: bool = False
    sliding_window: bool = False
    interpret: bool = False  # run Pallas kernels as plain JAX, on any device

    @property
    def dispatch(self) -> DispatchMethod:
        if self.ring_of_experts:
            return "ring"
        return "padded" if self.accelerator == "cpu" else "ragged"

    def tile_size(self, length: int) -> int:
        """Returns the side of an attention tile. On CPU a tile fits a core's cache."""
        return min(length, 128 if self.accelerator == "cpu" else 512)

    @property
    def gather_chunk_size(self) -> int:
        """Sparse attention gathers the keys of this many queries at a time."""
        return 32 if self.accelerator == "cpu" else 128

    @property
    def loss_chunk_size(self) -> int:
        """Cross-entropy takes this many tokens for each pass over the head's gradient."""
        return 512 if self.accelerator == "cpu" else 2048

    def matmul_precision(self, dtype: str) -> AbstractContextManager[Any]:
        """Keeps float32 exact. By default accelerators round its operands to TF32 or bfloat16."""
        rounds = self.accelerator != "cpu" and dtype == "float32"
        return jax.default_matmul_precision("highest") if rounds else nullcontext()

    def gathers_keys(self, length: int, topk: int) -> bool:
        """Tells whether sparse attention gathers the top-k keys, instead of masking the others."""
        return length >= _GATHER_RATIO * topk

    def attention(
        self, q: jax.Array, k: jax.Array, v: jax.Array, mask: AttentionMask
    ) -> tuple[jax.Array, jax.Array]:
        """Runs the fastest flash attention that applies, and returns its output and `lse`."""
        portable = self.why_portable_attention(q.dtype, q.shape[1], k.shape[1], q.shape[-1])
        if portable or mask.bitmask is not None:
            return flash_xla.flash_attention(q, k, v, mask, self.tile_size(k.shape[1]))
        if self.accelerator == "tpu":
            from shoal_trainers.lm.kernels.attention import splash

            return splash.splash_attention(q, k, v, mask.key_range, self.interpret)
        from shoal_trainers.lm.kernels.attention import flash_triton

        return flash_triton.flash_attention(q, k, v, mask.key_range, self.interpret)

    @jax.named_scope("gathered_attention")
    def gathered_attention(
        self, q: jax.Array, latents: jax.Array, indices: jax.Array, value_dim: int
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Attends to each query's selected latents, whose first `value_dim` features are values."""
        (heads, latent_dim), topk, size = q.shape[2:], indices.shape[2], self.gather_chunk_size
        if self.why_portable_gathered(q.dtype, heads, topk, value_dim, latent_dim - value_dim):
            out, lse, probs = gathered_attention(q, latents, indices, size)
            return out[..., :value_dim], lse, probs
        from shoal_trainers.lm.kernels.sparse.attention_triton import fused_gathered_attention

        return fused_gathered_attention(q, latents, indices, size, value_dim, self.interpret)

    def indexer_scores(
        self, indexer: IndexerProjections, key_range: KeyRange, tile_size: int
    ) -> jax.Array:
        """Returns the scores of a chunk of queries, which are -inf for keys out of range."""
        if not self.fuses_scores(indexer.keys.dtype, indexer.queries.shape[1], tile_size):
            return tiled_scores(indexer, key_range, tile_size)
        from shoal_trainers.lm.kernels.sparse.scores_triton import fused_scores

        return fused_scores(indexer, key_range, self.interpret)

    def highest_indices(self, scores: jax.Array, key_range: KeyRange, topk: int) -> jax.Array:
        if not self.fuses_topk(scores.shape[-1]):
            return highest_indices(scores, key_range, topk)
        from shoal_trainers.lm.kernels.sparse.topk_triton import radix_topk

        return radix_topk(scores, key_range, topk, self.interpret)

    def experts(
        self, expert: ExpertFn, weights: Any, x: jax.Array, expert_ids: jax.Array, gates: jax.Array
    ) -> jax.Array:
        """Returns each token's gated sum over its experts. An id past the last expert adds 0."""
        widths = [width for matrix in jax.tree.leaves(weights) for width in matrix.shape[1:]]
        if self.why_portable_experts(x.dtype, widths):
            tile_size = 128 if self.accelerator == "cpu" else 2048
            return tiled_experts(expert, tile_size, weights, x, expert_ids, gates)
        if self.accelerator == "tpu":
            from shoal_trainers.lm.kernels.gmm.megablox import grouped_matmul
        else:
            from shoal_trainers.lm.kernels.gmm.triton import grouped_matmul
        gmm = partial(grouped_matmul, interpret=self.interpret)
        return grouped_experts(expert, gmm, weights, x, expert_ids, gates)

    def why_portable_attention(
        self, dtype: DTypeLike, queries: int, keys: int, head_dim: int
    ) -> str | None:
        """Returns what the accelerator's kernel for dense attention needs, if that is lacking."""
        if self.accelerator == "tpu":
            if queries != keys and queries % 256:
                return "each device's part of data.seq_len to be a multiple of 256"
            if self.sliding_window:
                return "a model with no sliding window"
            return "a data.seq_len that is a multiple of 128" if keys % 128 else None
        if head_dim > 256:
            return "heads of at most 256 features"
        return self._triton_lacks(dtype, "each device's part of data.seq_len", [queries, keys])

    def why_portable_gathered(
        self, dtype: DTypeLike, heads: int, topk: int, value_dim: int, rope_dim: int
    ) -> str | None:
        if lacking := self._triton_lacks(dtype, "the indexer's top-k", [topk]):
            return lacking
        if value_dim not in (16, 32, 64, 128, 256, 512) or rope_dim not in (16, 32, 64):
            return "powers of two as kv_lora_rank (16 to 512) and qk_rope_head_dim (16 to 64)"
        return "each device to have a multiple of 16 heads" if heads % 16 else None

    def why_portable_experts(self, dtype: DTypeLike, widths: Sequence[int]) -> str | None:
        if self.accelerator == "tpu":
            return None
        return self._triton_lacks(dtype, "each side of an expert's matrices", widths)

    def fuses_scores(self, dtype: DTypeLike, queries: int, keys: int) -> bool:
        return not self._triton_lacks(dtype, "each length", [queries, keys])

    def fuses_topk(self, keys: int) -> bool:
        return not self._triton_lacks(jnp.bfloat16, "the length", [keys])  # it has no matmul

    def _triton_lacks(self, dtype: DTypeLike, what: str, lengths: Sequence[int]) -> str | None:
        if self.accelerator != "gpu":
            return "a GPU"
        if jnp.dtype(dtype) != jnp.bfloat16 and not self.interpret:
            return "bfloat16"  # in float32 its tiles would not fit a GPU's shared memory
        if not find_spec("jax.experimental.pallas.triton"):
            return "Pallas's Triton backend, which this version of JAX lacks"
        return f"{what} to be a multiple of 64" if any(n % 64 for n in lengths) else None
