"""Chooses the documents to hold out, with a number of reads that does not grow with the corpus.

The tokens are divided into equal strata. From each, a run of whole documents is held out, which
begins at the first document after a random point.
"""

import math
import random

from pydantic import BaseModel

from shoal.data.cache.manifest import Span
from shoal.data.cache.reader import TokenReader
from shoal.data.cache.store import in_threads
from shoal.data.corpus import held_out_start

_MOST_STRATA = 256
_SEARCHED_TOKENS = 1 << 25  # by all strata together, for the starts of documents
_FIRST_READ = 1 << 10


class Split(BaseModel):
    train: list[Span]
    held_out: list[Span]
    is_tail: bool = False  # there were too few documents to take a sample of


def hold_out(reader: TokenReader, documents: int, fraction: float) -> Split:
    total, wanted = reader.manifest.tokens, round(documents * fraction)
    wanted = min(max(wanted, bool(reader.manifest.row_length)), documents - 1)
    train, held_out, done = [], [], 0
    for start, stop in _runs(reader, documents, wanted) if wanted else ():
        if (start := max(start, done)) < stop:  # a long document may reach into the next stratum
            train += [(done, start)] * (done < start)
            held_out.append((start, done := stop))
    train += [(done, total)] * (done < total)
    if held_out and train:
        return Split(train=train, held_out=held_out)
    cut = held_out_start(total, fraction)
    return Split(train=[(0, cut)], held_out=[(cut - 1, total)], is_tail=True)


def _runs(reader: TokenReader, documents: int, wanted: int) -> list[Span]:
    total = reader.manifest.tokens
    in_run = math.ceil(wanted / _MOST_STRATA)
    strata, mean = round(wanted / in_run), total // documents
    reach = _SEARCHED_TOKENS // (2 * strata)

    def run_of(stratum: int) -> Span:
        low, high = (total * n // strata for n in (stratum, stratum + 1))
        room = max(0, high - low - in_run * mean)
        point = low + int(random.Random(stratum).random() * room)
        start = _next_document(reader, point, reach)
        if start is None:  # the documents are too long to find, so they are cut
            return point, min(point + in_run * mean, total)
        stop = _next_document(reader, start + (in_run - 1) * mean + 1, reach)
        return start, min(start + in_run * mean, total) if stop is None else stop

    return in_threads(run_of, range(strata))


def _next_document(reader: TokenReader, point: int, reach: int) -> int | None:
    """Returns the first offset from `point` on at which a document starts, or the tokens end."""
    total, length = reader.manifest.tokens, reader.manifest.row_length
    if length or not point:
        return min(total, -(-point // length) * length) if length else 0
    start, size = point, _FIRST_READ
    while start < min(total, point + reach):
        starts = reader.read(start - 1, start + size).starts[1:]
        if starts.any():
            return start + int(starts.argmax())
        start, size = start + size, min(2 * size, point + reach - start - size)
    return total if start >= total else None
