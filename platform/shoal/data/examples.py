"""Packed language-model examples: by index for a run, or all of a data set in order."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np

from shoal.data import random_tokens
from shoal.data.cache.store import TokenCache
from shoal.data.cache.windows import open_windows
from shoal.data.corpus import Corpus, Window
from shoal.data.ingest.files import RANDOM_TOKENS
from shoal.data.legacy.token_cache import open_tokens
from shoal.data.mixture import Mixture, parts_of
from shoal.data.packing import pack
from shoal.data.sampler import Sampler
from shoal.data.staging import Staging
from shoal.data.types import Batch, HasNotices, Source
from shoal.errors import JobError
from shoal.job.spec import SourceCursor, Split, StageSpec
from shoal.storage.progress import progress


class TokenExamples:
    def __init__(self, spec: StageSpec, split: Split) -> None:
        length = self._seq_len = spec.data.seq_len
        self._windows = Sampler(spec, split, partial(open_corpus, spec, length, length))
        self.read_ahead = self._windows.read_ahead

    def __call__(self, indices: np.ndarray) -> Batch:
        windows = self._windows(indices)
        return _batch(windows, len(windows), self._seq_len)


def open_corpus(spec: StageSpec, seq_len: int, stride: int, cursor: SourceCursor) -> Corpus:
    """Opens any source that `token_source` made."""
    if cursor.manifest:
        return open_windows(TokenCache.at(spec.data.cache), cursor.manifest, seq_len, stride)
    _, is_random, vocab_size = cursor.fingerprint.partition(random_tokens.FINGERPRINT_PREFIX)
    if is_random:
        return random_tokens.RandomTokens(int(vocab_size), seq_len)
    return open_tokens(spec.data_root / cursor.fingerprint, seq_len, stride)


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
        if (corpus := staging.corpus(part)) is None:
            raise JobError(f"{RANDOM_TOKENS} has no end, so it cannot be read whole; name files")
        for notice in part.notices() if isinstance(part, HasNotices) else ():
            notify(notice)
        corpora.append(corpus)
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
