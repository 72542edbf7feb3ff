"""Packed language-model examples, each a pure function of its index."""

from functools import partial

import numpy as np

from shoal.data.packing import pack
from shoal.data.sampler import Sampler
from shoal.data.token_cache import open_tokens
from shoal.data.types import Batch
from shoal.job.spec import Split, StageSpec


class TokenExamples:
    def __init__(self, spec: StageSpec, split: Split) -> None:
        length = self._seq_len = spec.data.seq_len
        self._windows = Sampler(spec, split, partial(open_tokens, seq_len=length, stride=length))

    def __call__(self, indices: np.ndarray) -> Batch:
        windows = self._windows(indices)
        tokens = np.zeros((len(windows), self._seq_len + 1), np.int32)
        segments, prompts = np.zeros_like(tokens), np.zeros(tokens.shape, bool)
        for index, (ids, documents, is_prompt) in enumerate(windows):
            tokens[index, : len(ids)] = ids
            segments[index, : len(ids)] = documents - documents[0] + 1
            prompts[index, : len(ids)] = is_prompt
        batch = pack(tokens, segments)
        return batch | {"loss_mask": batch["loss_mask"] & ~prompts[:, 1:]}
