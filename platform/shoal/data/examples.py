"""Packed language-model examples, each a pure function of its index."""

import grain
import numpy as np

from shoal.data.corpus import open_corpora
from shoal.data.packing import pack
from shoal.job.spec import Split, StageSpec
from shoal.trainer import Batch


class TokenExamples:
    """Training repeats each corpus, in a new order each epoch. Evaluation goes through once."""

    def __init__(self, spec: StageSpec, split: Split) -> None:
        data = spec.data
        self._seq_len = data.seq_len
        held_out = data.eval if isinstance(data.eval, float) else None
        corpora = open_corpora(spec.data_folder("train" if held_out else split), data.seq_len)
        parts = []
        for number, (whole, _) in enumerate(corpora):
            corpus = whole.split(held_out)[split == "eval"] if held_out else whole
            if split == "train":
                order = grain.MapDataset.range(min(len(corpus), data.limit or len(corpus)))
                seed = (spec.seed + number) % 2**32
                order = (order.shuffle(seed) if data.shuffle else order).repeat()
            else:
                # A fixed seed, so that runs with different seeds are scored on the same examples.
                order = grain.MapDataset.range(len(corpus))
                order = order.shuffle(0) if data.shuffle else order
            parts.append(order.map(corpus.window))
        shares = [share for _, share in corpora]
        self._windows = grain.MapDataset.mix(parts, shares) if len(parts) > 1 else parts[0]

    def __call__(self, indices: np.ndarray) -> Batch:
        chosen = [self._windows[int(index)] for index in indices if index < len(self._windows)]
        tokens = np.zeros((len(chosen), self._seq_len + 1), np.int32)
        segments = np.zeros_like(tokens)
        for row, (ids, documents) in enumerate(chosen):
            tokens[row, : len(ids)] = ids
            segments[row, : len(ids)] = documents - documents[0] + 1
        return pack(tokens, segments)
