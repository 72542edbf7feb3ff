"""A source of text and token files."""

import hashlib
import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from shoal.data import token_cache
from shoal.data.ingest import tokenize
from shoal.data.ingest.documents import read_documents
from shoal.data.ingest.files import find_files, holds_ids
from shoal.data.ingest.id_files import IdFile
from shoal.data.ingest.progress import progress
from shoal.data.ingest.scan import Scan, cached, scan_ids, scan_text
from shoal.data.tokenizers import ByteTokenizer, Tokenizer, load_tokenizer
from shoal.data.types import ParallelMap
from shoal.errors import JobError
from shoal.job.data import Data, Paths
from shoal.storage.paths import AnyPath


@dataclass(frozen=True)
class Vocabulary:
    """The model's vocabulary size, and its own tokenizer and end token if it has them."""

    size: int
    tokenizer: str | Tokenizer | None = None  # `data.tokenizer` takes precedence
    end_token: int | None = None


class FileSource:
    """Reads every file once to check and fingerprint it; writes nothing until `prepare`."""

    def __init__(self, key: str, sources: Paths, data: Data, vocabulary: Vocabulary) -> None:
        self._key, self._data, self._vocabulary = key, data, vocabulary
        self._files, self._scans = find_files(key, sources), []
        with progress(f"Checking {key}", len(self._files)) as advance:
            for file in self._files:
                self._scans.append(self._scan(file))
                advance(1)
        if not (digests := [scan.digest for scan in self._scans if scan.size]):
            raise JobError(f"{key} = {sources!r}: there is nothing in it; name other files")
        self._rows = sum(scan.rows for scan in self._scans)
        if self._rows:
            self._check_rows()
        recipe = (token_cache.FORMAT, digests, self._rows or self._end_token)
        self.fingerprint = hashlib.sha256(repr(recipe).encode()).hexdigest()[:20]

    @property
    def files(self) -> list[AnyPath]:
        return self._files

    def prepare(self, folder: Path, parallel_map: ParallelMap) -> None:
        row_length = self._data.seq_len + 1 if self._rows else None
        has_prompts = any(scan.has_prompts for scan in self._scans)
        with (
            progress(f"Tokenizing {self._key}", sum(s.size for s in self._scans)) as advance,
            token_cache.Writer(folder, self._vocabulary.size, row_length, has_prompts) as writer,
        ):
            for are_ids, files in itertools.groupby(self._files, holds_ids):
                if are_ids:
                    self._copy_ids(files, writer, advance)
                    continue
                for batch in self._encoded(files, parallel_map):
                    writer.add(batch.ids, batch.ends, batch.is_prompt)
                    advance(batch.characters)

    def _encoded(
        self, files: Iterable[AnyPath], parallel_map: ParallelMap
    ) -> Iterable[tokenize.Encoded]:
        tokenizer, end_token = self._tokenizer, self._end_token
        assert end_token is not None
        documents = (d for file in files for d in read_documents(file, self._data.column))
        if isinstance(tokenizer, ByteTokenizer):  # it only copies, so Ray would slow it down
            parallel_map = map
        encode = partial(tokenize.encode, tokenizer, end_token)
        return parallel_map(encode, tokenize.batches(documents, tokenizer))

    def _copy_ids(
        self, files: Iterable[AnyPath], writer: token_cache.Writer, advance: Callable[[int], None]
    ) -> None:
        end_token = None if self._rows else self._end_token
        for file in files:
            for ids in IdFile.open(file, self._data, self._vocabulary.size).blocks():
                writer.add(ids, 1 + np.flatnonzero(end_token is not None and ids == end_token))
                advance(len(ids))
            writer.end_document()

    def _scan(self, file: AnyPath) -> Scan:
        data, size = self._data, self._vocabulary.size
        if holds_ids(file):
            return cached(file, partial(scan_ids, IdFile.open(file, data, size), size))
        return cached(file, partial(scan_text, file, data.column, self._tokenizer.fingerprint))

    def _check_rows(self) -> None:
        for file, scan in zip(self._files, self._scans, strict=True):
            if scan.size and not scan.rows:
                raise JobError(f"{file}: cannot be joined with .npy files of rows; use one kind")
        if self._key == "data.train" and isinstance(self._data.eval, float) and self._rows < 2:
            raise JobError(f"data.eval = {self._data.eval}: data.train has only one row; add more")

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
    def _end_token(self) -> int | None:
        key, end_token = "data.end_token", self._data.end_token
        if end_token is None:
            key, end_token = "model.eos_token_id", self._implied_end_token()
        if end_token is not None and end_token >= self._vocabulary.size:
            raise JobError(
                f"{key} = {end_token} is past model.vocab_size = {self._vocabulary.size}; "
                "give an id below it"
            )
        return end_token

    def _implied_end_token(self) -> int | None:
        vocabulary = self._vocabulary
        if self._data.tokenizer or vocabulary.tokenizer or not all(map(holds_ids, self._files)):
            known = [self._tokenizer.end_token, vocabulary.end_token]
            if known == [None, None]:
                raise JobError("data.tokenizer names no end-of-text token; set data.end_token")
            return next(token for token in known if token is not None)
        if vocabulary.end_token is not None:
            return vocabulary.end_token
        # Ids from an unnamed tokenizer: 256 ends a document only if they can all be bytes.
        highest = max(scan.highest_id for scan in self._scans)
        could_be_bytes = highest < ByteTokenizer.vocab_size <= vocabulary.size
        return ByteTokenizer.end_token if could_be_bytes else None
