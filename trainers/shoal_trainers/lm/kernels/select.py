"""Which kernel runs where. Pallas is slow to import, so its kernels are imported where used."""

from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from typing import Any

import jax
import jax.numpy as jnp

from shoal_trainers.lm.kernels.attention.flash_xla import blocked_attention
from shoal_trainers.lm.kernels.gmm.permute import Expert, sorted_experts
from shoal_trainers.lm.kernels.gmm.xla import tiled_experts
from shoal_trainers.lm.kernels.tiles import Sight

# Gathering pays once a row is so many times longer than top-k.
_GATHERS_FROM = 6


@dataclass(frozen=True)
class Kernels:
    accelerator: str = "cpu"
    ring_of_experts: bool = False
    windowed: bool = False
    interpret: bool = False  # run Pallas kernels as plain JAX, on any device

    @property
    def dispatch(self) -> str:
        if self.ring_of_experts:
            return "ring"
        return "padded" if self.accelerator == "cpu" else "ragged"

    def tile(self, length: int) -> int:
        """Queries and keys in a tile: on CPU, few enough to stay in a core's cache."""
        return min(length, 128 if self.accelerator == "cpu" else 512)

    @property
    def gathered_queries(self) -> int:
        return 32 if self.accelerator == "cpu" else 128

    @property
    def scored_tokens(self) -> int:
        """In a chunk of the vocabulary loss, each of which reads and writes the head's gradient."""
        return 512 if self.accelerator == "cpu" else 2048

    def gathers(self, length: int, topk: int) -> bool:
        """Whether sparse attention gathers its keys, or masks the others in causal tiles."""
        return length >= _GATHERS_FROM * topk

    def attention(
        self, q: jax.Array, k: jax.Array, v: jax.Array, sight: Sight
    ) -> tuple[jax.Array, jax.Array]:
        length, dense = k.shape[1], sight.bits is None
        plainly_causal = dense and not self.windowed and q.shape[1] == length
        if self.accelerator == "tpu" and plainly_causal and length % 128 == 0:
            from shoal_trainers.lm.kernels import tpu

            return tpu.causal_attention(q, k, v, sight.span, self.interpret)
        if dense and q.shape[-1] <= 256 and self._suits_triton(q, q.shape[1], length):
            from shoal_trainers.lm.kernels.attention import flash_triton

            return flash_triton.attention(q, k, v, sight.span, self.interpret)
        return blocked_attention(q, k, v, sight, self.tile(length))

    def experts(self, expert: Expert, matrices: Any, *routed: jax.Array) -> jax.Array:
        """For tokens, their choices and the gates. The choice of a non-existent expert gives 0."""
        widths = [width for matrix in jax.tree.leaves(matrices) for width in matrix.shape[1:]]
        if self.accelerator == "tpu":
            from shoal_trainers.lm.kernels.tpu import grouped_matmul
        elif self._suits_triton(routed[0], *widths):
            from shoal_trainers.lm.kernels.gmm.triton import grouped_matmul
        else:
            tile = 128 if self.accelerator == "cpu" else 2048
            return tiled_experts(expert, tile, matrices, *routed)
        product = partial(grouped_matmul, interpret=self.interpret)
        return sorted_experts(expert, product, matrices, *routed)

    def _suits_triton(self, operand: jax.Array, *lengths: int) -> bool:
        """In float32 the kernels' tiles would not fit a GPU's shared memory."""
        if self.accelerator != "gpu" or not (operand.dtype == jnp.bfloat16 or self.interpret):
            return False
        there = find_spec("jax.experimental.pallas.triton")  # JAX means to remove it
        return bool(there) and all(length % 64 == 0 for length in lengths)
