"""Several sources in fixed proportions. Each is prepared by itself, and keeps its own position."""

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
    """With the place in the data where the stage before it ends.

    That is counted in tokens, so that a stage with longer sequences goes on from the same place.
    """

    def converted(examples: float) -> int:
        return math.ceil(examples * before.data.seq_len / spec.data.seq_len)

    end = before.example_indices(spec.first_step).start
    same = before.fingerprints.get("train") == spec.fingerprints.get("train")
    earlier = {draw.fingerprint: draw for draw in before.draws.get("train", ())}
    draws = []
    for number, draw in enumerate(spec.draws.get("train", ())):
        if old := before.draws["train"][number] if same else earlier.get(draw.fingerprint):
            start = converted(old.start + (0 if same else end * old.share))
            draw = draw.model_copy(update={"order": old.order, "start": start})
        draws.append(draw)
    changed = spec.draws | ({"train": tuple(draws)} if draws else {})
    return spec.model_copy(update={"first_example": converted(end) * same, "draws": changed})
