"""Packed language-model examples: by index for a run, or all of a data set in order."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np

from shoal.data.ingest.file_source import FileSource
from shoal.data.ingest.files import RANDOM_TOKENS
from shoal.data.mixture import Mixture, parts_of
from shoal.data.packing import pack
from shoal.data.sampler import Sampler
from shoal.data.staging import Staging
from shoal.data.token_cache import Window, open_tokens
from shoal.data.types import Batch, Source
from shoal.errors import JobError
from shoal.job.spec import Split, StageSpec
from shoal.storage.progress import progress


class TokenExamples:
    def __init__(self, spec: StageSpec, split: Split) -> None:
        length = self._seq_len = spec.data.seq_len
        self._windows = Sampler(spec, split, partial(open_tokens, seq_len=length, stride=length))

    def __call__(self, indices: np.ndarray) -> Batch:
        windows = self._windows(indices)
        return _batch(windows, len(windows), self._seq_len)


def all_batches(
    source: Source | Mixture,
    seq_len: int,
    batch_size: int,
    notify: Callable[[str], object],
    title: str = "Reading",
) -> Iterator[Batch]:
    """Yields each of the source's examples once, with no run or cluster. The last batch is padded.

    `seq_len` is that of the `Data` that the source was made from. A mixture's weights are ignored.
    """
    staging, corpora = Staging(), []
    for part in parts_of(source):
        if not isinstance(part, FileSource):
            raise JobError(f"{RANDOM_TOKENS} has no end, so it cannot be read whole; name files")
        for notice in part.notices(staging.prepared):
            notify(notice)
        corpora.append(part.corpus(staging.prepared(part)))
    windows = (corpus.example(index) for corpus in corpora for index in range(len(corpus)))
    with progress(title, sum(map(len, corpora))) as advance:
        while some := list(itertools.islice(windows, batch_size)):
            yield _batch(some, batch_size, seq_len)
            advance(len(some))


def _batch(windows: Sequence[Window], size: int, seq_len: int) -> Batch:
    tokens = np.zeros((size, seq_len + 1), np.int32)
    segments, prompts = np.zeros_like(tokens), np.zeros(tokens.shape, bool)
    for index, (ids, documents, is_prompt) in enumerate(windows):
        tokens[index, : len(ids)] = ids
        segments[index, : len(ids)] = documents - documents[0] + 1
        prompts[index, : len(ids)] = is_prompt
    batch = pack(tokens, segments)
    return batch | {"loss_mask": batch["loss_mask"] & ~prompts[:, 1:]}
