"""The examples of a source in the token cache."""

import math
from collections.abc import Sequence

from shoal.data.cache.manifest import Manifest, Span, manifest_name
from shoal.data.cache.reader import TokenReader, joined, offsets_of, overlaps
from shoal.data.cache.store import TokenCache
from shoal.data.corpus import Corpus, Window
from shoal.errors import MissingInput


class Windows:
    """Joins spans of tokens, and cuts them into windows `stride` tokens apart, or into rows."""

    def __init__(
        self, reader: TokenReader, spans: Sequence[Span], seq_len: int, stride: int
    ) -> None:
        self._reader, self._spans, self._seq_len = reader, spans, seq_len
        self._stride = reader.manifest.row_length or stride
        self._offsets = offsets_of([stop - start for start, stop in spans])

    def __len__(self) -> int:
        return 1 + max(0, math.ceil((self._offsets[-1] - 1 - self._seq_len) / self._stride))

    def example(self, index: int) -> Window:
        start, parts = index * self._stride, []
        for number, low, high in overlaps(self._offsets, start, start + self._seq_len + 1):
            span_start = self._spans[number][0]
            parts.append(self._reader.read(span_start + low, span_start + high))
            parts[-1].starts[0] = True  # no attention or loss crosses a gap
        ids, starts, unscored = joined(parts)
        return Window(ids, starts.cumsum(), unscored)

    def split(self, fraction: float) -> tuple[Corpus, Corpus]:
        """The manifest was made for this fraction, and holds both parts."""
        manifest, sizes = self._reader.manifest, (self._seq_len, self._stride)
        train, held_out = manifest.train, manifest.held_out
        return Windows(self._reader, train, *sizes), Windows(self._reader, held_out, *sizes)


def open_windows(cache: TokenCache, key: str, seq_len: int, stride: int) -> Windows:
    path = cache.path(manifest_name(key))
    try:
        manifest = Manifest.model_validate_json(path.read_bytes())
    except FileNotFoundError:
        raise MissingInput(
            f"{path} is missing here; set data.cache to a place that every host sees"
        ) from None
    reader = TokenReader(manifest, cache, keep_blocks=stride < seq_len)
    return Windows(reader, [(0, manifest.tokens)], seq_len, stride)
