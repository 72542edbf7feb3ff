"""Packed language-model examples, each a pure function of its index."""

import grain
import numpy as np

from shoal.data.corpus import Corpus, open_corpus
from shoal.job.spec import Split, StageSpec
from shoal.trainer import Batch


class TokenExamples:
    """Training repeats its corpus, in a new order each epoch. Evaluation goes through once."""

    def __init__(self, spec: StageSpec, split: Split) -> None:
        data = spec.data
        self._seq_len = data.seq_len
        if isinstance(data.eval, float):
            train, held_out = open_corpus(spec.data_folder("train"), data.seq_len).split(data.eval)
            self._corpus: Corpus = train if split == "train" else held_out
        else:
            self._corpus = open_corpus(spec.data_folder(split), data.seq_len)

        count = len(self._corpus)
        if split == "train":
            order = grain.MapDataset.range(min(count, data.limit or count))
            self._order = (order.shuffle(spec.seed) if data.shuffle else order).repeat()
        else:
            # A fixed seed, so that runs with different seeds are scored on the same examples.
            order = grain.MapDataset.range(count)
            self._order = order.shuffle(0) if data.shuffle else order

    def __call__(self, indices: np.ndarray) -> Batch:
        chosen = [self._order[int(index)] for index in indices if index < len(self._order)]
        tokens = np.zeros((len(chosen), self._seq_len + 1), np.int32)
        segments = np.zeros_like(tokens)
        for row, index in enumerate(chosen):
            ids, documents = self._corpus.window(index)
            tokens[row, : len(ids)] = ids
            segments[row, : len(ids)] = documents - documents[0] + 1
        return pack(tokens, segments)


def pack(tokens: np.ndarray, segments: np.ndarray) -> Batch:
    """A batch from windows of `seq_len + 1` tokens. Segments number documents; 0 is padding."""
    here, following = segments[:, :-1], segments[:, 1:]
    places = np.arange(here.shape[1], dtype=np.int32)
    starts = np.where(np.diff(here, prepend=-1) != 0, places, 0)
    return {
        "inputs": tokens[:, :-1],
        "targets": tokens[:, 1:],
        "segments": here,
        "positions": places - np.maximum.accumulate(starts, axis=1),
        "scored": (here > 0) & (here == following),
    }
