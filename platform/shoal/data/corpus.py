"""A corpus: the examples of a prepared source, by index."""

import bisect
import zlib
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np


class Window(NamedTuple):
    tokens: np.ndarray  # up to `seq_len + 1`
    documents: np.ndarray  # each token's document number
    is_prompt: np.ndarray | bool = False


class Corpus(Protocol):
    def __len__(self) -> int: ...

    def example(self, index: int) -> Any: ...

    def split(self, fraction: float) -> "tuple[Corpus, Corpus]":
        """Returns the part to train on and the `fraction` to hold out. They share no target."""


def held_out_start(length: int, fraction: float) -> int:
    return max(1, length - max(1, round(length * fraction)))


@dataclass(frozen=True)
class Stratified:
    """Holds out one example from each of many equal strata, in constant memory."""

    whole: Corpus
    strata: int = 0
    held_out: bool = False

    def __len__(self) -> int:
        return self.strata if self.held_out else len(self.whole) - self.strata

    def example(self, index: int) -> Any:
        if self.held_out:
            return self.whole.example(self._held_out_of(index))
        strata = range(self.strata)
        skipped = bisect.bisect_right(strata, index, key=lambda n: self._held_out_of(n) - n)
        return self.whole.example(index + skipped)

    def split(self, fraction: float) -> tuple[Corpus, Corpus]:
        strata = len(self.whole) - held_out_start(len(self.whole), fraction)
        return Stratified(self.whole, strata), Stratified(self.whole, strata, held_out=True)

    def _held_out_of(self, stratum: int) -> int:
        start, stop = (len(self.whole) * n // self.strata for n in (stratum, stratum + 1))
        return start + zlib.crc32(str(stratum).encode()) % (stop - start)
