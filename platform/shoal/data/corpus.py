"""The token cache: a source's tokens in one memory-mapped file, and its windows by index."""

import json
import math
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol, Self

import numpy as np

FORMAT = 1  # part of every file source's fingerprint
_MANIFEST, _TOKENS, _ENDS = "corpus.json", "tokens.bin", "document-ends.npy"


class Corpus(Protocol):
    def __len__(self) -> int: ...

    def example(self, index: int) -> Any:
        """Of tokens: up to `seq_len + 1`, and a number for each one's document."""

    def split(self, fraction: float) -> tuple[Self, Self]:
        """The start of the corpus, and the `fraction` at its end. They share no target."""


@dataclass(frozen=True)
class Documents:
    """Joined documents, cut into windows `stride` tokens apart. The last may be short."""

    tokens: np.ndarray
    ends: np.ndarray
    span: range
    seq_len: int
    stride: int

    def __len__(self) -> int:
        return 1 + max(0, math.ceil((len(self.span) - 1 - self.seq_len) / self.stride))

    def example(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        places = self.span[index * self.stride :][: self.seq_len + 1]
        documents = np.searchsorted(self.ends, np.arange(places.start, places.stop), side="right")
        return self.tokens[places.start : places.stop], documents

    def split(self, fraction: float) -> tuple[Self, Self]:
        cut = held_out_start(len(self.span), fraction)
        return replace(self, span=self.span[:cut]), replace(self, span=self.span[cut - 1 :])


@dataclass(frozen=True)
class Rows:
    """One example a row, each one document."""

    rows: np.ndarray

    def __len__(self) -> int:
        return len(self.rows)

    def example(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        return self.rows[index], np.zeros(self.rows.shape[1], int)

    def split(self, fraction: float) -> tuple[Self, Self]:
        cut = held_out_start(len(self), fraction)
        return replace(self, rows=self.rows[:cut]), replace(self, rows=self.rows[cut:])


@dataclass(frozen=True)
class RandomTokens:
    vocab_size: int
    seq_len: int
    seeds: range = range(1 << 30)

    def __len__(self) -> int:
        return len(self.seeds)

    def example(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        random = np.random.default_rng(self.seeds[index])
        tokens = random.integers(self.vocab_size, size=self.seq_len + 1)
        return tokens, np.zeros_like(tokens)

    def split(self, fraction: float) -> tuple[Self, Self]:
        cut = held_out_start(len(self), fraction)
        return replace(self, seeds=self.seeds[:cut]), replace(self, seeds=self.seeds[cut:])


def held_out_start(length: int, fraction: float) -> int:
    return max(1, length - max(1, round(length * fraction)))


def parts_of(folder: Path) -> dict[Path, float]:
    """The folders of a mixture's corpora, and their shares; or any other source's own."""
    manifest = folder / _MANIFEST
    shares = manifest.exists() and json.loads(manifest.read_text()).get("shares")
    return {folder / str(n): share for n, share in enumerate(shares)} if shares else {folder: 1.0}


def open_tokens(folder: Path, seq_len: int, stride: int) -> Corpus:
    manifest = json.loads((folder / _MANIFEST).read_text())
    if "random_below" in manifest:
        return RandomTokens(manifest["random_below"], seq_len)
    tokens = np.memmap(folder / _TOKENS, manifest["dtype"], mode="r")
    if manifest["row_length"]:
        return Rows(tokens.reshape(-1, manifest["row_length"]))
    ends = np.load(folder / _ENDS, mmap_mode="r")
    return Documents(tokens, ends, range(len(tokens)), seq_len, stride)


def write_mixture(folder: Path, shares: list[float]) -> list[Path]:
    """Returns the folders for its corpora."""
    (folder / _MANIFEST).write_text(json.dumps({"format": FORMAT, "shares": shares}))
    places = [folder / str(number) for number in range(len(shares))]
    for place in places:
        place.mkdir(exist_ok=True)
    return places


def write_random(folder: Path, vocab_size: int) -> None:
    (folder / _MANIFEST).write_text(json.dumps({"format": FORMAT, "random_below": vocab_size}))


class Writer:
    def __init__(self, folder: Path, vocab_size: int, row_length: int | None) -> None:
        self._folder, self._row_length = folder, row_length
        self._dtype = "<u2" if vocab_size <= 1 << 16 else "<u4"
        self._count = 0
        self._ends = [0]

    def __enter__(self) -> Self:
        self._file = (self._folder / _TOKENS).open("wb")
        return self

    def add(self, ids: np.ndarray, split_after: int | None = None) -> None:
        if split_after is not None:
            self._ends += (self._count + 1 + np.flatnonzero(ids == split_after)).tolist()
        self._file.write(ids.astype(self._dtype).tobytes())
        self._count += len(ids)

    def end_document(self, end_token: int | None = None) -> None:
        if self._count > self._ends[-1]:
            self.add(np.array([] if end_token is None else [end_token]))
            self._ends.append(self._count)

    def __exit__(self, *_: object) -> None:
        self._file.flush()
        os.fsync(self._file.fileno())
        self._file.close()
        np.save(self._folder / _ENDS, np.array(self._ends[1:], np.int64))
        manifest = {"format": FORMAT, "dtype": self._dtype, "row_length": self._row_length}
        (self._folder / _MANIFEST).write_text(json.dumps(manifest))
