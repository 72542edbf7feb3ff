"""A source of text, chats and token files."""

import hashlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from datetime import date, datetime, time
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from shoal.data import token_cache
from shoal.data.ingest.documents import read_documents
from shoal.data.ingest.end_tokens import EndTokens
from shoal.data.ingest.files import find_files, holds_ids
from shoal.data.ingest.id_files import IdFile
from shoal.data.ingest.replies import ReplyFinder
from shoal.data.ingest.scan import Scan, cached, scan_ids, scan_text
from shoal.data.ingest.tokenize import Encoded, Encoder
from shoal.data.tokenizer_config import load_chat_templates
from shoal.data.tokenizers import ByteTokenizer, TextTokenizer, Tokenizer, load_tokenizer
from shoal.data.types import ParallelMap, Source
from shoal.errors import JobError
from shoal.job.data import TOKENIZATION_VERSION, Data, Paths
from shoal.storage.paths import AnyPath
from shoal.storage.progress import progress


@dataclass(frozen=True)
class Vocabulary:
    """The model's vocabulary size, and its own tokenizer and special tokens if it has them."""

    size: int
    tokenizer: str | Tokenizer | None = None  # `data.tokenizer` takes precedence
    end_tokens: tuple[int, ...] = ()
    start_token: int | None = None  # only if the job asks for one


class FileSource:
    """Reads every file once to check and fingerprint it; writes nothing until `prepare`."""

    def __init__(
        self, key: str, sources: Paths, data: Data, vocabulary: Vocabulary, stride: int
    ) -> None:
        self._key, self._data, self._vocabulary, self._stride = key, data, vocabulary, stride
        self._about = f"{key} = {sources!r}"
        self._version = data.tokenization_version or TOKENIZATION_VERSION
        self._files, self._scans = find_files(key, sources), []
        with progress(f"Checking {key}", len(self._files)) as advance:
            for file in self._files:
                self._scans.append(self._scan(file))
                advance(1)
        if not any(scan.size for scan in self._scans):
            raise JobError(f"{self._about}: there is nothing in it; name other files")
        self.has_chats = any(scan.has_chats for scan in self._scans)
        self._has_documents = any(scan.has_documents for scan in self._scans)
        self._has_prompts = any(scan.has_prompts for scan in self._scans)
        self._id_scans = [scan for scan in self._scans if scan.last_id is not None]
        self._rows = sum(scan.rows for scan in self._scans)
        if self._rows:
            self._check_rows()
        else:
            self._check_end_token()
        self.fingerprint = hashlib.sha256(repr(self._recipe()).encode()).hexdigest()[:20]

    @property
    def files(self) -> list[AnyPath]:
        return self._files

    def prepare(self, folder: Path, parallel_map: ParallelMap) -> None:
        row_length = self._data.seq_len + 1 if self._rows else None
        layout = self._vocabulary.size, row_length, self._has_prompts, self._version
        with (
            progress(f"Tokenizing {self._key}", sum(s.size for s in self._scans)) as advance,
            token_cache.Writer(folder, *layout) as writer,
        ):
            for are_ids, files in itertools.groupby(self._files, holds_ids):
                if are_ids:
                    self._copy_ids(files, writer, advance)
                    continue
                for batch in self._encoded(files, parallel_map):
                    writer.add(batch.ids, batch.ends, batch.is_prompt)
                    writer.remarks.update(batch.remarks)
                    advance(batch.characters)

    def corpus(self, folder: Path) -> token_cache.Corpus:
        return token_cache.open_tokens(folder, self._data.seq_len, self._stride)

    def notices(self, prepared: Callable[[Source], Path]) -> Iterator[str]:
        """Only chats and prompts are prepared for this, which also finds the faulty ones."""
        if self._has_documents:
            yield from self._start_notices()
            yield from self._end_tokens.text_notices()
        if any(scan.has_unread_chats for scan in self._scans):
            yield (
                f"{self._about}: its records have messages beside their text, and only the text "
                "is read; set data.column to messages to train on the chats"
            )
        if self._id_scans and not self._rows:
            yield from self._end_tokens.token_file_notices(self._about, self._id_scans)
        if self._has_prompts:
            folder = prepared(self)
            for remark, count in token_cache.remarks(folder).items():
                yield f"{self._about}: {remark.format(f'{count:,}')}"
            yield from self._length_notices(token_cache.document_lengths(folder))

    def _start_notices(self) -> Iterator[str]:
        wanted, added = self._vocabulary.start_token, self._encoder.start_tokens
        if replace(self._encoder, version=TOKENIZATION_VERSION).start_tokens != added:
            yield (
                "documents get no start token, though the tokenizer has one: the run has "
                "data.tokenization_version = 1, as those of Shoal 0.1 do"
            )
        elif wanted is not None and wanted not in added:
            yield (
                f"model.bos_token_id = {wanted} has no effect on training: the tokenizer does not "
                "put it before a text; if the model expects it, include it in the data"
            )

    def _length_notices(self, lengths: np.ndarray) -> Iterator[str]:
        seq_len, kind = self._data.seq_len, "chats" if self.has_chats else "records"
        if self._stride == seq_len and (count := np.count_nonzero(lengths > seq_len + 1)):
            yield (
                f"{self._about}: {count:,} of its {len(lengths):,} {kind} do not fit in "
                f"data.seq_len = {seq_len} and are cut into parts, which do not see each other; "
                f"the longest needs {lengths.max() - 1}"
            )

    def _recipe(self) -> tuple[object, ...]:
        """Returns all that the tokens depend on. Stored runs hold the hash of version 1's."""
        digests = [scan.digest for scan in self._scans if scan.size]
        if self._rows:
            return 1, digests, self._rows
        end_token = self._end_tokens.for_text
        template = [self._reply_finder.template.fingerprint] if self._reply_finder else []
        if self._version == 1:
            return 1, digests, next(iter(self._id_ends), end_token), *template
        for_text = (self._encoder.start_tokens, end_token) if self._has_documents else None
        return self._version, digests, for_text, self._id_ends, *template

    def _encoded(self, files: Iterable[AnyPath], parallel_map: ParallelMap) -> Iterable[Encoded]:
        column, with_chats = self._data.column, self._version > 1
        records = (record for file in files for record in read_documents(file, column, with_chats))
        if isinstance(self._tokenizer, ByteTokenizer):  # it only copies, so Ray would slow it down
            parallel_map = map
        return parallel_map(self._encoder.encode, self._encoder.batches(records))

    def _copy_ids(
        self, files: Iterable[AnyPath], writer: token_cache.Writer, advance: Callable[[int], None]
    ) -> None:
        for file in files:
            for ids in IdFile.open(file, self._data, self._vocabulary.size).blocks():
                writer.add(ids, 1 + np.flatnonzero(np.isin(ids, self._id_ends, kind="sort")))
                advance(len(ids))
            writer.end_document()

    def _scan(self, file: AnyPath) -> Scan:
        data, size = self._data, self._vocabulary.size
        if holds_ids(file):
            stored = IdFile.open(file, data, size)
            candidates = () if stored.rows else self._end_tokens.candidates
            return cached(file, partial(scan_ids, stored, size, candidates))
        settings = data.column, self._version > 1, self._tokenizer.fingerprint
        return cached(file, partial(scan_text, file, *settings))

    def _check_rows(self) -> None:
        for file, scan in zip(self._files, self._scans, strict=True):
            if scan.size and not scan.rows:
                raise JobError(f"{file}: cannot be joined with .npy files of rows; use one kind")
        if self._key == "data.train" and isinstance(self._data.eval, float) and self._rows < 2:
            raise JobError(f"data.eval = {self._data.eval}: data.train has only one row; add more")

    def _check_end_token(self) -> None:
        end_token, size = self._end_tokens.for_text, self._vocabulary.size
        is_all_chats = not (self._has_documents or self._id_scans)
        if end_token is None and self._end_tokens.tokenizer and not is_all_chats:
            raise JobError("data.tokenizer names no end-of-text token; set data.end_token")
        if end_token is not None and end_token >= size:
            key = "model.eos_token_id" if self._data.end_token is None else "data.end_token"
            raise JobError(
                f"{key} = {end_token} is past model.vocab_size = {size}; give an id below it"
            )

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        name = self._data.tokenizer or self._vocabulary.tokenizer or "bytes"
        tokenizer = load_tokenizer(name) if isinstance(name, str) else name
        if tokenizer.vocab_size > self._vocabulary.size:
            raise JobError(
                f"data.tokenizer = {name!r} has {tokenizer.vocab_size} tokens, but "
                f"model.vocab_size = {self._vocabulary.size}; raise it to {tokenizer.vocab_size} "
                "or choose another tokenizer"
            )
        return tokenizer

    @cached_property
    def _end_tokens(self) -> EndTokens:
        data, vocabulary = self._data, self._vocabulary
        is_known = data.tokenizer or vocabulary.tokenizer or not all(map(holds_ids, self._files))
        tokenizer = self._tokenizer if is_known else None
        return EndTokens(data, tokenizer, vocabulary.end_tokens, vocabulary.size)

    @cached_property
    def _id_ends(self) -> tuple[int, ...]:
        has_documents = self._id_scans and not self._rows
        return self._end_tokens.in_token_files(self._id_scans) if has_documents else ()

    @cached_property
    def _encoder(self) -> Encoder:
        end_token = self._end_tokens.for_text
        return Encoder(self._tokenizer, end_token, self._version, self._reply_finder)

    @cached_property
    def _reply_finder(self) -> ReplyFinder | None:
        if not self.has_chats:
            return None
        if not isinstance(tokenizer := self._tokenizer, TextTokenizer):
            raise JobError(f"{self._about} holds chats; set data.tokenizer to a chat model's")
        data, template = self._data, tokenizer.chat_template
        sources = load_chat_templates(data.chat_template) if data.chat_template else None
        now = datetime.combine(data.chat_date or date.today(), time())
        template = replace(template, sources=sources or template.sources, now=now)
        return ReplyFinder(template, list(tokenizer.special_tokens))
