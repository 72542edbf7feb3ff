"""Maps a global example index to an example: shuffling, repeating and mixing."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import grain
import numpy as np

from shoal.data.token_cache import Corpus
from shoal.job.spec import Split, StageSpec


class Sampler:
    """Training repeats each corpus, reshuffled each epoch; evaluation reads it once."""

    def __init__(
        self, spec: StageSpec, split: Split, open_corpus: Callable[[Path], Corpus]
    ) -> None:
        data = spec.data
        held_out = data.eval if isinstance(data.eval, float) else None
        cursors, parts = spec.draws["train" if held_out else split], []
        for cursor in cursors:
            whole = open_corpus(spec.data_root / cursor.fingerprint)
            corpus = whole.split(held_out)[split == "eval"] if held_out else whole
            if split == "train":
                order = grain.MapDataset.range(min(len(corpus), data.limit or len(corpus)))
                seed = (spec.seed + cursor.order) % 2**32
                order = (order.shuffle(seed) if data.shuffle else order).repeat()
                order = order[cursor.start :] if cursor.start else order
            else:
                # A fixed seed, so that runs with different seeds are scored on the same examples.
                order = grain.MapDataset.range(len(corpus))
                order = order.shuffle(0) if data.shuffle else order
            parts.append(order.map(corpus.example))
        shares = [cursor.share for cursor in cursors]
        self._examples = grain.MapDataset.mix(parts, shares) if len(parts) > 1 else parts[0]

    def __call__(self, indices: np.ndarray) -> list[Any]:
        return [self._examples[int(index)] for index in indices if index < len(self._examples)]
