"""Tokenizes documents and chats in batches of bounded size, which can run in parallel."""

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from shoal.data.chat_template import ChatError
from shoal.data.ingest.chats import Chat
from shoal.data.ingest.documents import BLOCK, Document, in_blocks
from shoal.data.ingest.replies import ReplyFinder
from shoal.data.tokenizers import HubTokenizer, TextTokenizer, Tokenizer
from shoal.errors import JobError

_BATCH = 1 << 20  # characters
_BATCH_PIECES = 1 << 13
_CONTEXT, _SEARCHED, _TRIES = 200, 8000, 20
_LIKELY_CUTS = re.compile(r"(?<=\w)(?=\s)|(?<=\S\n)(?=\S)")


class Piece(NamedTuple):
    """A document, or a part of a long one."""

    context: str  # the text before it: some tokenizers treat a text's start specially
    text: str
    prompt_length: int  # this many of its first characters carry no loss
    starts: bool  # it is the first piece of its document
    ends: bool


class Encoded(NamedTuple):
    ids: np.ndarray
    ends: np.ndarray  # of documents
    is_prompt: np.ndarray  # for each id
    characters: int
    remarks: Counter[str]


class _Tokens(NamedTuple):
    ids: np.ndarray
    is_prompt: np.ndarray


@dataclass(frozen=True)
class Encoder:
    tokenizer: Tokenizer
    end_token: int | None  # chats need none
    version: int  # `data.tokenization_version`
    reply_finder: ReplyFinder | None = None

    @property
    def start_tokens(self) -> tuple[int, ...]:
        if self.version > 1 and isinstance(self.tokenizer, HubTokenizer):
            return self.tokenizer.start_tokens
        return ()

    def batches(self, records: Iterable[Document | Chat]) -> Iterator[list[Piece | Chat]]:
        batch, size = [], 0
        for item in itertools.chain.from_iterable(map(self._items, records)):
            batch.append(item)
            if (size := size + _size(item)) >= _BATCH or len(batch) == _BATCH_PIECES:
                yield batch
                batch, size = [], 0
        if batch:
            yield batch

    def encode(self, batch: Sequence[Piece | Chat]) -> Encoded:
        remarks, parts = Counter[str](), []
        for _, group in itertools.groupby(batch, type):
            items = list(group)
            parts += self._chats([item for item in items if isinstance(item, Chat)], remarks)
            parts += self._pieces([item for item in items if isinstance(item, Piece)])
        ends = [isinstance(item, Chat) or item.ends for item in batch]
        return Encoded(
            np.concatenate([part.ids for part in parts], dtype=np.uint32, casting="unsafe"),
            np.cumsum([len(part.ids) for part in parts])[ends],
            np.concatenate([part.is_prompt for part in parts]),
            sum(map(_size, batch)),
            remarks,
        )

    def _items(self, record: Document | Chat) -> Iterator[Piece | Chat]:
        if isinstance(record, Chat):
            yield record
            return
        blocks, prompt = record.blocks, record.prompt
        if prompt and self.version > 1 and isinstance(self.tokenizer, HubTokenizer):
            # Tokenized by itself, the completion could gain a space that the joined text lacks.
            yield Piece("", prompt + "".join(blocks), len(prompt), True, True)
            return
        for piece in _cut(in_blocks(prompt), self.tokenizer) if prompt else ():
            yield piece._replace(prompt_length=len(piece.text), ends=False)
        for piece in _cut(blocks, self.tokenizer):
            yield piece._replace(starts=False) if prompt else piece

    def _chats(self, chats: list[Chat], remarks: Counter[str]) -> list[_Tokens]:
        transcripts = []
        for chat in chats:
            assert self.reply_finder
            try:
                transcripts.append(self.reply_finder.transcript(chat))
            except ChatError as error:
                raise JobError(f"{chat.where}: {error}") from None
            remarks.update(transcripts[-1].remarks)
        return self._masked([(each.text, each.replies) for each in transcripts])

    def _pieces(self, pieces: list[Piece]) -> Iterator[_Tokens]:
        def is_joined(piece: Piece) -> bool:
            return bool(piece.prompt_length and piece.ends)

        pairs = [(p.text, [range(p.prompt_length, len(p.text))]) for p in pieces if is_joined(p)]
        joined = iter(self._masked(pairs))
        plain = iter(
            self.tokenizer.encode([p.context + p.text for p in pieces if not is_joined(p)])
        )
        for piece in pieces:
            if is_joined(piece):
                yield self._delimited(piece, *next(joined))
                continue
            skipped = len(self.tokenizer.encode([piece.context])[0]) if piece.context else 0
            ids = next(plain)[skipped:]
            yield self._delimited(piece, ids, np.full(len(ids), piece.prompt_length > 0))

    def _delimited(self, piece: Piece, ids: np.ndarray, is_prompt: np.ndarray) -> _Tokens:
        """Adds the start and end tokens, unless the text spells them out itself."""
        start = self.start_tokens if piece.starts else ()
        if start and tuple(ids[: len(start)]) != start:
            ids, is_prompt = np.append(start, ids), np.append([True] * len(start), is_prompt)
        has_end = self.version > 1 and len(ids) and ids[-1] == self.end_token and not is_prompt[-1]
        if piece.ends and not has_end:
            assert self.end_token is not None
            ids, is_prompt = np.append(ids, self.end_token), np.append(is_prompt, False)
        return _Tokens(ids, is_prompt)

    def _masked(self, texts: list[tuple[str, list[range]]]) -> list[_Tokens]:
        """Tokenizes each text once. A token carries loss if it overlaps one of the text's spans."""
        if not texts:
            return []
        assert isinstance(self.tokenizer, TextTokenizer)
        found, encoded = [], self.tokenizer.encode_with_offsets([text for text, _ in texts])
        for (ids, offsets), (_, spans) in zip(encoded, texts, strict=True):
            scored = np.zeros(len(ids), bool)
            for span in filter(None, spans):
                scored |= (offsets[:, 1] > span.start) & (offsets[:, 0] < span.stop)
            found.append(_Tokens(ids, ~scored))
        return found


def _size(item: Piece | Chat) -> int:
    return item.size if isinstance(item, Chat) else len(item.text)


def _cut(blocks: Iterable[str], tokenizer: Tokenizer) -> Iterator[Piece]:
    context = rest = ""
    for block in blocks:
        if len(rest := rest + block) >= BLOCK and (cut := _clean_cut(rest, tokenizer)):
            yield Piece(context, rest[:cut], 0, not context, False)
            context, rest = rest[cut - _CONTEXT : cut], rest[cut:]
    yield Piece(context, rest, 0, not context, True)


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
