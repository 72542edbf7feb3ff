"""Tokenizes documents in batches of bounded size, which can run in parallel."""

import itertools
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from shoal.data.ingest.documents import BLOCK, Document, in_blocks
from shoal.data.tokenizers import Tokenizer

_BATCH = 1 << 20  # characters
_BATCH_PIECES = 1 << 13
_CONTEXT, _SEARCHED, _TRIES = 200, 8000, 20
_LIKELY_CUTS = re.compile(r"(?<=\w)(?=\s)|(?<=\S\n)(?=\S)")


class Piece(NamedTuple):
    context: str  # the text before it: some tokenizers treat a text's start specially
    text: str
    is_prompt: bool
    ends: bool  # it is the last piece of its document


class Encoded(NamedTuple):
    ids: np.ndarray
    ends: np.ndarray  # of documents
    is_prompt: np.ndarray  # for each id
    characters: int


def batches(documents: Iterable[Document], tokenizer: Tokenizer) -> Iterator[list[Piece]]:
    batch, size = [], 0
    for blocks, prompt in documents:
        before = _pieces(in_blocks(prompt), tokenizer, True) if prompt else ()
        for piece in itertools.chain(before, _pieces(blocks, tokenizer, False)):
            batch.append(piece)
            if (size := size + len(piece.text)) >= _BATCH or len(batch) == _BATCH_PIECES:
                yield batch
                batch, size = [], 0
    if batch:
        yield batch


def encode(tokenizer: Tokenizer, end_token: int, batch: list[Piece]) -> Encoded:
    found = tokenizer.encode([piece.context + piece.text for piece in batch])
    end, parts, lengths = np.array([end_token], np.uint32), [], []
    for piece, ids in zip(batch, found, strict=True):
        own = ids[len(tokenizer.encode([piece.context])[0]) :] if piece.context else ids
        parts += [own, end] if piece.ends else [own]
        lengths.append(len(own) + piece.ends)
    return Encoded(
        np.concatenate(parts, dtype=np.uint32, casting="unsafe"),
        np.cumsum(lengths)[[piece.ends for piece in batch]],
        np.repeat([piece.is_prompt for piece in batch], lengths),
        sum(len(piece.text) for piece in batch),
    )


def _pieces(blocks: Iterable[str], tokenizer: Tokenizer, is_prompt: bool) -> Iterator[Piece]:
    context = rest = ""
    for block in blocks:
        if len(rest := rest + block) >= BLOCK and (cut := _clean_cut(rest, tokenizer)):
            yield Piece(context, rest[:cut], is_prompt, False)
            context, rest = rest[cut - _CONTEXT : cut], rest[cut:]
    yield Piece(context, rest, is_prompt, not is_prompt)


def _clean_cut(text: str, tokenizer: Tokenizer) -> int | None:
    """Returns an offset near the end where the text can be cut without changing any token."""
    near_end = range(len(text) - _SEARCHED, len(text) - _CONTEXT)
    likely = (found.start() for found in _LIKELY_CUTS.finditer(text, near_end[0], near_end[-1]))
    for cut in itertools.chain(itertools.islice(likely, _TRIES), near_end[:_TRIES]):
        around = text[cut - _CONTEXT : cut + _CONTEXT]
        before, whole = tokenizer.encode([around[:_CONTEXT], around])
        if np.array_equal(before, whole[: len(before)]) and len(before) < len(whole):
            return cut
    return None
