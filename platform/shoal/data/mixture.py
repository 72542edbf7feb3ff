"""Mixtures of sources in fixed proportions. Each source is prepared alone and has a cursor."""

import hashlib
import math

from shoal.data.types import Source
from shoal.job.spec import SourceCursor, StageSpec


class Mixture:
    def __init__(self, parts: list[Source], weights: list[float]) -> None:
        self.parts, self.shares = parts, [weight / sum(weights) for weight in weights]
        recipe = [part.fingerprint for part in parts], self.shares
        self.fingerprint = hashlib.sha256(repr(recipe).encode()).hexdigest()[:20]


def parts_of(source: Source | Mixture) -> list[Source]:
    return source.parts if isinstance(source, Mixture) else [source]


def cursors_of(source: Source | Mixture) -> tuple[SourceCursor, ...]:
    shares = source.shares if isinstance(source, Mixture) else [1.0]
    pairs = enumerate(zip(parts_of(source), shares, strict=True))
    return tuple(
        SourceCursor(fingerprint=p.fingerprint, share=share, order=n) for n, (p, share) in pairs
    )


def continue_from(spec: StageSpec, before: StageSpec) -> StageSpec:
    """Returns `spec` with its data cursors set to where the previous stage ends.

    Positions are converted through tokens, so a change of `seq_len` keeps them.
    """

    def converted(examples: float) -> int:
        return math.ceil(examples * before.data.seq_len / spec.data.seq_len)

    end = before.example_indices(spec.first_step).start
    same = before.fingerprints.get("train") == spec.fingerprints.get("train")
    earlier = {cursor.fingerprint: cursor for cursor in before.draws.get("train", ())}
    cursors = []
    for number, cursor in enumerate(spec.draws.get("train", ())):
        if old := before.draws["train"][number] if same else earlier.get(cursor.fingerprint):
            start = converted(old.start + (0 if same else end * old.share))
            cursor = cursor.model_copy(update={"order": old.order, "start": start})
        cursors.append(cursor)
    changed = spec.draws | ({"train": tuple(cursors)} if cursors else {})
    return spec.model_copy(update={"first_example": converted(end) * same, "draws": changed})
