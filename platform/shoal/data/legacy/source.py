"""A source that one process reads whole to fingerprint it, and again to write it as one file."""

import hashlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from shoal.data.corpus import Corpus
from shoal.data.ingest.conventions import Conventions, Vocabulary
from shoal.data.ingest.files import find_files
from shoal.data.legacy import scan, token_cache
from shoal.data.tokenizers import ByteTokenizer
from shoal.data.types import ParallelMap
from shoal.errors import JobError
from shoal.job.data import Data, Paths
from shoal.storage.paths import AnyPath
from shoal.storage.progress import progress


class LegacySource:
    def __init__(
        self, key: str, sources: Paths, data: Data, vocabulary: Vocabulary, stride: int
    ) -> None:
        self._key, self._data, self._vocab_size, self._stride = key, data, vocabulary.size, stride
        self._about, self._conventions = f"{key} = {sources!r}", Conventions(data, vocabulary)
        self._files, self._scans = find_files(key, sources), []
        only_ids = all(map(_holds_ids, self._files))
        self._end_tokens = self._conventions.for_ids if only_ids else self._conventions.for_text
        with progress(f"Checking {key}", len(self._files)) as advance:
            for file in self._files:
                self._scans.append(self._scan(file))
                advance(1)
        if not any(each.size for each in self._scans):
            raise JobError(f"{self._about}: there is nothing in it; name other files")
        self._id_scans = [each for each in self._scans if each.last_id is not None]
        self._rows = sum(each.rows for each in self._scans)
        for file, each in zip(self._files, self._scans, strict=True):
            if self._rows and each.size and not each.rows:
                raise JobError(f"{file}: cannot be joined with .npy files of rows; use one kind")
        self.fingerprint = hashlib.sha256(repr(self._recipe()).encode()).hexdigest()[:20]

    def prepare(self, folder: Path, parallel_map: ParallelMap) -> None:
        row_length = self._data.seq_len + 1 if self._rows else None
        has_prompts = any(each.has_prompts for each in self._scans)
        with (
            progress(f"Tokenizing {self._key}", len(self._files)) as advance,
            token_cache.Writer(folder, self._vocab_size, row_length, has_prompts) as writer,
        ):
            for are_ids, files in itertools.groupby(_counted(self._files, advance), _holds_ids):
                if are_ids:
                    self._copy_ids(files, writer)
                else:
                    self._tokenize(files, writer, parallel_map)

    def corpus(self, folder: Path) -> Corpus:
        return token_cache.open_tokens(folder, self._data.seq_len, self._stride)

    def notices(self) -> Iterator[str]:
        if any(each.has_documents for each in self._scans):
            yield from self._conventions.text_notices()
        if self._id_scans and not self._rows:
            yield from self._end_tokens.token_file_notices(self._about, self._id_scans)

    def _recipe(self) -> tuple[object, ...]:
        """Returns all that the tokens depend on. Stored runs hold its hash."""
        digests = [each.digest for each in self._scans if each.size]
        if self._rows:
            return 1, digests, self._rows
        recipe = 1, digests, next(iter(self._id_ends), self._end_tokens.for_text)
        finder = self._conventions.encoder.reply_finder
        has_chats = any(each.has_chats for each in self._scans)
        return (*recipe, finder.template.fingerprint) if finder and has_chats else recipe

    def _tokenize(
        self, files: Iterable[AnyPath], writer: token_cache.Writer, parallel_map: ParallelMap
    ) -> None:
        encoder = self._conventions.encoder
        records = (each for file in files for each in scan.records_of(file, self._data.column))
        if isinstance(encoder.tokenizer, ByteTokenizer):  # it only copies: Ray would slow it down
            parallel_map = map
        for encoded in parallel_map(encoder.encode, encoder.batches(records)):
            for where, reason in encoded.refused:
                raise JobError(f"{where}: {reason}")
            writer.add_documents(encoded.tokens)
        writer.end_document()

    def _copy_ids(self, files: Iterable[AnyPath], writer: token_cache.Writer) -> None:
        for file in files:
            for ids in scan.blocks_of(scan.token_file(file, self._data, self._vocab_size)):
                writer.add(ids, 1 + np.flatnonzero(np.isin(ids, self._id_ends, kind="sort")))
            writer.end_document()

    def _scan(self, file: AnyPath) -> scan.Scan:
        if _holds_ids(file):
            source = scan.token_file(file, self._data, self._vocab_size)
            candidates = () if source.row_length else self._end_tokens.candidates
            return scan.cached(file, partial(scan.scan_ids, source, self._vocab_size, candidates))
        settings = self._data.column, self._conventions.tokenizer.fingerprint
        return scan.cached(file, partial(scan.scan_text, file, *settings))

    @cached_property
    def _id_ends(self) -> tuple[int, ...]:
        has_documents = self._id_scans and not self._rows
        return self._end_tokens.in_token_files(self._id_scans) if has_documents else ()


def _holds_ids(file: AnyPath) -> bool:
    return scan.kind_in_0_1(file) in ("npy", "bin")


def _counted(files: Iterable[AnyPath], advance: Callable[[int], None]) -> Iterator[AnyPath]:
    for file in files:
        yield file
        advance(1)
