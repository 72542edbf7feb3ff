"""Checks and fingerprints token files from samples of them, and copies those that hosts need."""

import hashlib
import shutil
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from pydantic import BaseModel

from shoal.data.cache.reader import check_ids
from shoal.data.cache.shards import Stored, TokenFile
from shoal.data.cache.store import TokenCache, key_of
from shoal.data.ingest.token_files import as_seen_here, open_token_file
from shoal.job.data import Data
from shoal.storage.paths import as_path, read_range

SMALL_BYTES = 16 << 20  # a source's token files are read whole up to this size
_SAMPLE_BYTES, _SAMPLES_OF_SOURCE, _FEWEST_SAMPLES = 16 << 10, 32, 3
_PADDING_RUN = 3  # random ids almost never repeat this often at the end of a row


class Survey(BaseModel):
    file: TokenFile
    digest: str
    sampled: int  # tokens
    highest_id: int = 0
    last_id: int | None = None
    occurrences: dict[int, int] = {}  # of the tokens that may end documents
    padded_rows: dict[int, int] = {}  # by the token that fills an end of them
    run_lengths: dict[int, int] = {}  # in all, of the tokens that most often end or begin rows

    @property
    def end_tokens(self) -> list[int]:
        return [*self.occurrences]

    @property
    def is_exact(self) -> bool:
        return self.sampled == self.file.tokens

    @property
    def version(self) -> str:
        """Keys what is made of the file. If it was only sampled, its name and time count too."""
        return key_of(self.digest, self.is_exact or self.file)

    def documents(self, end_tokens: Sequence[int]) -> int:
        """In a file with no index that was only sampled, this is an estimate."""
        if self.file.index:
            return self.file.index.documents
        if self.file.row_length:
            return self.file.tokens // self.file.row_length
        ends = sum(self.occurrences.get(token, 0) for token in end_tokens)
        return round(ends * self.file.tokens / self.sampled) + (self.last_id not in end_tokens)


@dataclass(frozen=True)
class Surveyor:
    cache: TokenCache
    data: Data
    vocab_size: int
    end_candidates: tuple[int, ...]
    samples: int | None  # of each file; None reads it whole

    @staticmethod
    def samples_for(files: Sequence[Stored]) -> int | None:
        if sum(file.size for file in files) <= SMALL_BYTES:
            return None
        return max(_FEWEST_SAMPLES, _SAMPLES_OF_SOURCE // len(files))

    def __call__(self, file: Stored, index: Stored | None) -> Survey:
        settings = self.data.token_dtype, self.data.seq_len, self.vocab_size, self.end_candidates
        name = f"surveys/{key_of(file, index, settings, self.samples)}.json"
        return self.cache.memoized(name, Survey, lambda: self._survey(file, index))

    def _survey(self, file: Stored, index: Stored | None) -> Survey:
        source = open_token_file(file, index, self.data, self.vocab_size)
        found = Survey(file=source, digest="", sampled=0)
        digest = hashlib.sha256(repr((source.tokens, source.row_length)).encode())
        occurrences, padded, runs = Counter[int](), Counter[int](), Counter[int]()
        for start, ids in self._blocks(source):
            check_ids(source, ids, start, self.vocab_size)
            digest.update(ids.astype("<u4").tobytes())
            found.sampled += len(ids)
            found.highest_id, found.last_id = max(found.highest_id, int(ids.max())), int(ids[-1])
            occurrences.update({end: int((ids == end).sum()) for end in self.end_candidates})
            if source.row_length:
                padded.update(_padding_tokens(rows := ids.reshape(-1, source.row_length)))
                runs.update(_run_lengths(rows))
        for start, stop in self._ranges(index.size, 8) if index else ():
            assert index
            digest.update(read_range(as_path(index.name), start, stop))
        found.digest, found.occurrences = digest.hexdigest(), +occurrences
        found.padded_rows, found.run_lengths = padded, dict(runs.most_common(4))
        return found

    def _blocks(self, source: TokenFile) -> Iterator[tuple[int, np.ndarray]]:
        if source.by_column:
            yield 0, _in_row_order(source)
            return
        itemsize, path = np.dtype(source.dtype).itemsize, as_path(source.file.name)
        unit = itemsize * (source.row_length or 1)
        for start, stop in self._ranges(source.tokens * itemsize, unit):
            content = read_range(path, source.offset + start, source.offset + stop)
            yield start // itemsize, np.frombuffer(content, source.dtype)

    def _ranges(self, size: int, unit: int) -> list[tuple[int, int]]:
        """Returns evenly spaced ranges of whole units, from the first byte to the last."""
        length = max(unit, _SAMPLE_BYTES // unit * unit)
        if self.samples is None or size <= self.samples * length:
            return [(0, size)] if size else []
        last = (size - length) // unit
        starts = (last * n // (self.samples - 1) * unit for n in range(self.samples))
        return [(start, start + length) for start in starts]


@dataclass(frozen=True)
class Copy:
    """A task that copies a token file into the cache."""

    cache: TokenCache

    def finished(self, survey: Survey) -> TokenFile | None:
        copy = _copy_of(survey)
        files = [copy.file, *([copy.index.file] if copy.index else [])]
        return copy if all(self.cache.holds(file.name, file.size) for file in files) else None

    def __call__(self, survey: Survey) -> TokenFile:
        source, copy = survey.file, _copy_of(survey)
        as_seen_here([source.file])
        if source.by_column:
            with self.cache.creating(copy.file.name) as target:
                target.write(_in_row_order(source).tobytes())
        else:
            self._copy(source.file, copy.file)
        if source.index and copy.index:
            self._copy(source.index.file, copy.index.file)
        return copy

    def _copy(self, source: Stored, copy: Stored) -> None:
        with as_path(source.name).open("rb") as file, self.cache.creating(copy.name) as target:
            shutil.copyfileobj(file, target)


def _copy_of(survey: Survey) -> TokenFile:
    copy = survey.file.model_copy(deep=True)
    key = key_of(survey.version, copy.dtype, copy.offset)
    if copy.by_column:
        copy.file.size, copy.offset, copy.by_column = copy.file.size - copy.offset, 0, False
    copy.file = Stored(name=f"copies/{key}.bin", size=copy.file.size, is_copy=True)
    if copy.index:
        copy.index.file = Stored(name=f"copies/{key}.idx", size=copy.index.file.size, is_copy=True)
    return copy


def _in_row_order(source: TokenFile) -> np.ndarray:
    content = as_path(source.file.name).read_bytes()
    by_column = np.frombuffer(content, source.dtype, offset=source.offset)
    return by_column.reshape(source.row_length or 1, -1).T.ravel()


def _run_lengths(rows: np.ndarray) -> Counter[int]:
    """Returns, by token, how many positions its runs at the ends of rows fill."""
    runs = Counter[int]()
    for ends in (rows, rows[:, ::-1]):
        lengths = (ends != ends[:, :1]).argmax(1)
        for token, length in zip(ends[:, 0].tolist(), lengths.tolist(), strict=True):
            runs[token] += length
    return runs


def _padding_tokens(rows: np.ndarray) -> list[int]:
    """Returns, for each row that looks padded, the token that it is padded with."""
    found = []
    for end in (rows[:, :_PADDING_RUN], rows[:, -_PADDING_RUN:]):
        is_padded = (end == end[:, :1]).all(1) & (rows != rows[:, :1]).any(1)
        found += end[is_padded, 0].tolist()
    return found
