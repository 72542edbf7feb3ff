"""Selects kernels and tile sizes by accelerator and by shape.

Pallas is slow to import, so its kernels are imported where they are used.
"""

from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from typing import Any, Literal

import jax
import jax.numpy as jnp

from shoal_trainers.lm.kernels.attention import flash_xla
from shoal_trainers.lm.kernels.gmm.permute import ExpertFn, grouped_experts
from shoal_trainers.lm.kernels.gmm.xla import tiled_experts
from shoal_trainers.lm.kernels.mask import AttentionMask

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

    def gathers_keys(self, length: int, topk: int) -> bool:
        """Tells whether sparse attention gathers the top-k keys, instead of masking the others."""
        return length >= _GATHER_RATIO * topk

    def attention(
        self, q: jax.Array, k: jax.Array, v: jax.Array, mask: AttentionMask
    ) -> tuple[jax.Array, jax.Array]:
        """Runs the fastest flash attention that applies, and returns its output and `lse`."""
        length, dense = k.shape[1], mask.bitmask is None
        plainly_causal = dense and not self.sliding_window and q.shape[1] == length
        if self.accelerator == "tpu" and plainly_causal and length % 128 == 0:
            from shoal_trainers.lm.kernels.attention import splash

            return splash.splash_attention(q, k, v, mask.key_range, self.interpret)
        if dense and q.shape[-1] <= 256 and self._suits_triton(q, q.shape[1], length):
            from shoal_trainers.lm.kernels.attention import flash_triton

            return flash_triton.flash_attention(q, k, v, mask.key_range, self.interpret)
        return flash_xla.flash_attention(q, k, v, mask, self.tile_size(length))

    def experts(
        self, expert: ExpertFn, weights: Any, x: jax.Array, expert_ids: jax.Array, gates: jax.Array
    ) -> jax.Array:
        """Returns each token's gated sum over its experts. An id past the last expert adds 0."""
        widths = [width for matrix in jax.tree.leaves(weights) for width in matrix.shape[1:]]
        if self.accelerator == "tpu":
            from shoal_trainers.lm.kernels.gmm.megablox import grouped_matmul
        elif self._suits_triton(x, *widths):
            from shoal_trainers.lm.kernels.gmm.triton import grouped_matmul
        else:
            tile_size = 128 if self.accelerator == "cpu" else 2048
            return tiled_experts(expert, tile_size, weights, x, expert_ids, gates)
        gmm = partial(grouped_matmul, interpret=self.interpret)
        return grouped_experts(expert, gmm, weights, x, expert_ids, gates)

    def _suits_triton(self, operand: jax.Array, *lengths: int) -> bool:
        # In float32 the kernels' tiles would not fit a GPU's shared memory.
        if self.accelerator != "gpu" or not (operand.dtype == jnp.bfloat16 or self.interpret):
            return False
        available = find_spec("jax.experimental.pallas.triton")  # JAX has deprecated it
        return bool(available) and all(length % 64 == 0 for length in lengths)
