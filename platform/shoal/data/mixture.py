"""Mixtures of sources in fixed proportions. Each source is prepared alone and has a cursor."""

import hashlib
from collections.abc import Sequence

from shoal.data.types import Source

_RESOLUTION = 1 << 40  # of a share, as a whole number


class Mixture:
    def __init__(self, parts: list[Source], weights: list[float]) -> None:
        self.parts, self.shares = parts, [weight / sum(weights) for weight in weights]

    @property
    def fingerprint(self) -> str:
        recipe = [part.fingerprint for part in self.parts], self.shares
        return hashlib.sha256(repr(recipe).encode()).hexdigest()[:20]


def parts_of(source: Source | Mixture) -> list[Source]:
    return source.parts if isinstance(source, Mixture) else [source]


def drawn(shares: Sequence[float], examples: int) -> list[int]:
    """Returns how many of a mixture's first `examples` each source supplies.

    Each source takes its share, rounded up, of what the earlier ones leave. So one more example
    raises exactly one count, which says where that example comes from.
    """
    weights, counts = [max(1, round(share * _RESOLUTION)) for share in shares], []
    remaining = sum(weights)
    for weight in weights:
        counts.append(-(-examples * weight // remaining))
        examples, remaining = examples - counts[-1], remaining - weight
    return counts
