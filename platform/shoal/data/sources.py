"""Checks a job's text and token files, and turns them into a token cache."""

import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from shoal.data import corpus
from shoal.data.files import RANDOM_TOKENS, find_files
from shoal.data.tokenizers import ByteTokenizer, Tokenizer, load_tokenizer
from shoal.errors import JobError
from shoal.job.schema import Data, Paths
from shoal.job.spec import Split
from shoal.text import open_text
from shoal.trainer import Source

_BLOCK = 1 << 22
# Read as plain text, these would train on their markup or their compressed bytes.
_NOT_TEXT = {".jsonl", ".ndjson", ".parquet", ".arrow", ".bin", ".npz", ".gz", ".zst", ".zip"}


@dataclass(frozen=True)
class Vocabulary:
    """What the model knows about its tokens."""

    size: int
    tokenizer: str | Tokenizer | None = None  # its own, unless the job names one
    end_token: int | None = None


def token_source(data: Data, split: Split, vocabulary: Vocabulary) -> Source:
    key, sources = f"data.{split}", getattr(data, split)
    if sources is None:
        raise JobError(f"{key} is missing: give files, or sample:python-stdlib to try things out")

    def single(paths: Paths) -> Source:
        if paths == RANDOM_TOKENS:
            return _RandomSource(vocabulary.size)
        return _FileSource(key, paths, data, vocabulary)

    return source_or_mixture(sources, single)


def source_or_mixture(sources: Any, single: Callable[[Paths], Source]) -> Source:
    if isinstance(sources[0], str):
        return single(sources)
    return _Mixture([single(part.path) for part in sources], [part.weight for part in sources])


def text_files(data: Data, split: Split) -> list[Path]:
    if (given := getattr(data, split)) is None:
        return []
    sources = [given] if isinstance(given[0], str) else [part.path for part in given]
    found = (_find(f"data.{split}", paths) for paths in sources if paths != RANDOM_TOKENS)
    return [file for files in found for file in files if not _is_npy(file)]


def _find(key: str, sources: Paths) -> list[Path]:
    for file in (files := find_files(key, sources)):
        if file.suffix.lower() in _NOT_TEXT:
            raise JobError(
                f"{key} = {str(file)!r}: this version reads plain text and .npy tokens; "
                f"convert the {file.suffix} file to one of those"
            )
    return files


class _Mixture:
    def __init__(self, parts: list[Source], weights: list[float]) -> None:
        self._parts, self._shares = parts, [weight / sum(weights) for weight in weights]
        recipe = [part.fingerprint for part in parts], self._shares
        self.fingerprint = hashlib.sha256(repr(recipe).encode()).hexdigest()[:20]

    def prepare(self, folder: Path) -> None:
        for part, place in zip(
            self._parts, corpus.write_mixture(folder, self._shares), strict=True
        ):
            part.prepare(place)


class _RandomSource:
    def __init__(self, vocab_size: int) -> None:
        self._vocab_size = vocab_size
        self.fingerprint = f"random-tokens-{vocab_size}"

    def prepare(self, folder: Path) -> None:
        corpus.write_random(folder, self._vocab_size)


class _FileSource:
    """Reads every file once to check and fingerprint it; writes nothing until `prepare`."""

    def __init__(self, key: str, sources: Paths, data: Data, vocabulary: Vocabulary) -> None:
        self._key, self._data, self._vocabulary = key, data, vocabulary
        self._files = _find(key, sources)
        self._rows = self._highest_id = 0
        hashes = [self._check_ids(f) if _is_npy(f) else self._check_text(f) for f in self._files]
        if not any(hashes):
            raise JobError(f"{key} = {sources!r}: there is nothing in it; name other files")
        if self._rows:
            self._check_rows()
        recipe = (corpus.FORMAT, [h for h in hashes if h], self._rows or self._end_token)
        self.fingerprint = hashlib.sha256(repr(recipe).encode()).hexdigest()[:20]

    def prepare(self, folder: Path) -> None:
        row_length = self._data.seq_len + 1 if self._rows else None
        with corpus.Writer(folder, self._vocabulary.size, row_length) as writer:
            for file in self._files:
                if _is_npy(file):
                    for ids in _blocks(self._open_ids(file)):
                        writer.add(ids, split_after=None if self._rows else self._end_token)
                    writer.end_document()
                else:
                    with open_text(file) as text:
                        for ids in self._tokenizer.encode(text):
                            writer.add(ids)
                    writer.end_document(self._end_token)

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
        if self._data.tokenizer or vocabulary.tokenizer or not all(map(_is_npy, self._files)):
            known = [self._tokenizer.end_token, vocabulary.end_token]
            if known == [None, None]:
                raise JobError("data.tokenizer names no end-of-text token; set data.end_token")
            return next(token for token in known if token is not None)
        if vocabulary.end_token is not None:
            return vocabulary.end_token
        # Ids from an unnamed tokenizer: 256 ends a document only if they can all be bytes.
        could_be_bytes = self._highest_id < ByteTokenizer.vocab_size <= vocabulary.size
        return ByteTokenizer.end_token if could_be_bytes else None

    def _check_text(self, file: Path) -> str | None:
        digest, empty = hashlib.sha256(self._tokenizer.fingerprint.encode()), True
        with open_text(file) as text:
            while block := text.read(_BLOCK):
                if "\0" in block:
                    raise self._error(file, "holds NUL bytes, so is not text; save it as UTF-8")
                digest.update(block.encode())
                empty = False
        return None if empty else digest.hexdigest()

    def _check_ids(self, file: Path) -> str | None:
        array, size = self._open_ids(file), self._vocabulary.size
        digest = hashlib.sha256(repr(array.shape).encode())
        for ids in _blocks(array):
            lowest, highest = int(ids.min()), int(ids.max())
            if lowest < 0:
                raise self._error(file, f"holds the token id {lowest}; ids start at 0")
            if highest >= size:
                raise self._error(
                    file,
                    f"holds the token id {highest}, but model.vocab_size = {size}; raise it to "
                    f"{highest + 1} or more, or tokenise for this model",
                )
            self._highest_id = max(self._highest_id, highest)
            digest.update(ids.astype("<u4").tobytes())
        self._rows += len(array) if array.ndim == 2 else 0
        return digest.hexdigest() if array.size else None

    def _check_rows(self) -> None:
        for file in self._files:
            if not _is_npy(file) or self._open_ids(file).ndim != 2:
                raise self._error(file, "cannot be joined with .npy files of rows; use one kind")
        if self._key == "data.train" and isinstance(self._data.eval, float) and self._rows < 2:
            raise JobError(f"data.eval = {self._data.eval}: data.train has only one row; add more")

    def _open_ids(self, file: Path) -> np.ndarray:
        try:
            array = np.lib.format.open_memmap(file, mode="r")
        except (ValueError, OSError) as error:
            raise self._error(file, f"not a readable .npy array ({error}); use np.save") from None
        if array.dtype.kind not in "iu" or array.ndim not in (1, 2):
            found = f"{array.dtype} of shape {array.shape}"
            raise self._error(file, f"holds {found}; save integers in one or two dimensions")
        if array.ndim == 2 and array.shape[1] != self._data.seq_len + 1:
            raise self._error(
                file,
                f"has rows of {array.shape[1]} tokens, but data.seq_len = {self._data.seq_len} "
                f"needs {self._data.seq_len + 1}; set data.seq_len to {array.shape[1] - 1}",
            )
        return array

    def _error(self, file: Path, complaint: str) -> JobError:
        return JobError(f"{self._key} = {str(file)!r}: {complaint}")


def _is_npy(file: Path) -> bool:
    return file.suffix.lower() == ".npy"


def _blocks(array: np.ndarray) -> Iterator[np.ndarray]:
    stride = max(1, _BLOCK // array.shape[1]) if array.ndim == 2 else _BLOCK
    for start in range(0, len(array), stride):
        yield array[start : start + stride].ravel()
