"""Uniformly random tokens, which are computed instead of stored."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np

from shoal.data.corpus import Window, held_out_start
from shoal.data.types import ParallelMap

FINGERPRINT_PREFIX = "random-tokens-"  # the vocabulary's size follows


class RandomSource:
    def __init__(self, vocab_size: int) -> None:
        self.fingerprint = f"{FINGERPRINT_PREFIX}{vocab_size}"

    def prepare(self, folder: Path, parallel_map: ParallelMap) -> None:
        """Writes nothing, since the fingerprint says all."""


@dataclass(frozen=True)
class RandomTokens:
    vocab_size: int
    seq_len: int
    seeds: range = range(1 << 30)

    def __len__(self) -> int:
        return len(self.seeds)

    def example(self, index: int) -> Window:
        random = np.random.default_rng(self.seeds[index])
        tokens = random.integers(self.vocab_size, size=self.seq_len + 1)
        return Window(tokens, np.zeros_like(tokens))

    def split(self, fraction: float) -> tuple[Self, Self]:
        cut = held_out_start(len(self.seeds), fraction)
        return replace(self, seeds=self.seeds[:cut]), replace(self, seeds=self.seeds[cut:])
