"""Which kernel runs where."""

from dataclasses import dataclass

import jax

from shoal_trainers.moe.kernels.blocked_attention import blocked_attention
from shoal_trainers.moe.kernels.grouped_matmul import grouped_matmul
from shoal_trainers.moe.kernels.tiles import Sight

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
        length = k.shape[1]
        plainly_causal = sight.bits is None and not self.windowed and q.shape[1] == length
        if self.accelerator == "tpu" and plainly_causal and length % 128 == 0:
            from shoal_trainers.moe.kernels import tpu  # Pallas is slow to import

            return tpu.causal_attention(q, k, v, sight.span, self.interpret)
        return blocked_attention(q, k, v, sight, self.tile(length))

    def grouped_matmul(self, x: jax.Array, weights: jax.Array, sizes: jax.Array) -> jax.Array:
        """x [row, in] by weights [group, out, in]. Rows past the last group give zeros."""
        if self.accelerator == "tpu":
            from shoal_trainers.moe.kernels import tpu

            return tpu.grouped_matmul(x, weights, sizes, self.interpret)
        return grouped_matmul(x, weights, sizes, 128 if self.accelerator == "cpu" else 2048)
