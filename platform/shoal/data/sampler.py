"""Maps a global example index to an example: shuffling, repeating, mixing and reading ahead."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any

import grain
import numpy as np

from shoal.data.corpus import Corpus
from shoal.data.mixture import drawn
from shoal.job.spec import SourceCursor, Split, StageSpec

_READERS = ThreadPoolExecutor(32, "read-ahead")  # they mostly wait for storage

Read = Callable[[], Any]  # reads one example


class Sampler:
    """Training repeats each corpus, reshuffled each epoch; evaluation reads it once."""

    def __init__(
        self, spec: StageSpec, split: Split, open_corpus: Callable[[SourceCursor], Corpus]
    ) -> None:
        held_out = spec.data.eval if isinstance(spec.data.eval, float) else None
        cursors, self._parts = spec.draws["train" if held_out else split], []
        for cursor in cursors:
            whole = open_corpus(cursor)
            corpus = whole.split(held_out)[split == "eval"] if held_out else whole
            order = _order(spec, split, cursor, len(corpus))
            self._parts.append(order.map(partial(partial, corpus.example)))
        self._shares = [cursor.share for cursor in cursors]
        self._starts = [cursor.start if split == "train" else 0 for cursor in cursors]
        if spec.data.tokenization_version == 1 and len(cursors) > 1:  # Grain's own pattern
            parts = [p[n:] if n else p for p, n in zip(self._parts, self._starts, strict=True)]
            self._parts = [grain.MapDataset.mix(parts, self._shares)]
            self._shares, self._starts = [1.0], [0]
        self._ahead: dict[int, Future[Any]] = {}

    def __call__(self, indices: np.ndarray) -> list[Any]:
        reads = (self._take(index) for index in map(int, indices))
        return [read() for read in reads if read]

    def read_ahead(self, indices: np.ndarray) -> None:
        """Starts to read these examples, and keeps each until it is asked for."""
        for index in map(int, indices):
            if index not in self._ahead and (read := self._locate(index)):
                self._ahead[index] = _READERS.submit(read)

    def _take(self, index: int) -> Read | None:
        return self._ahead.pop(index).result if index in self._ahead else self._locate(index)

    def _locate(self, index: int) -> Read | None:
        """Returns None once any source of an evaluation has run out."""
        before, after = drawn(self._shares, index), drawn(self._shares, index + 1)
        if any(count > len(part) for count, part in zip(after, self._parts, strict=True)):
            return None
        source = next(n for n, count in enumerate(after) if count > before[n])
        read: Read = self._parts[source][max(0, self._starts[source] + before[source])]
        return read


def _order(spec: StageSpec, split: Split, cursor: SourceCursor, length: int) -> Any:
    data = spec.data
    if split == "eval":
        # A fixed seed, so that runs with different seeds are scored on the same examples.
        order = grain.MapDataset.range(length)
        return order.shuffle(0) if data.shuffle else order
    order = grain.MapDataset.range(min(length, data.limit or length))
    return (order.shuffle((spec.seed + cursor.order) % 2**32) if data.shuffle else order).repeat()
