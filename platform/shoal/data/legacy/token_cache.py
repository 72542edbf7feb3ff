"""A source's tokens in one memory-mapped file in the run directory, and its windows by index."""

import array
import json
import math
import os
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np

from shoal.data.cache.shards import Tokens
from shoal.data.corpus import Corpus, Window, held_out_start

_MANIFEST, _TOKENS, _ENDS = "corpus.json", "tokens.bin", "document-ends.npy"
_PROMPTS = "is-prompt.bin"


@dataclass(frozen=True)
class Documents:
    """Concatenated documents, cut into windows `stride` tokens apart. The last may be short."""

    tokens: np.ndarray
    ends: np.ndarray
    span: range
    seq_len: int
    stride: int
    is_prompt: np.ndarray | None = None

    def __len__(self) -> int:
        return 1 + max(0, math.ceil((len(self.span) - 1 - self.seq_len) / self.stride))

    def example(self, index: int) -> Window:
        offsets = self.span[index * self.stride :][: self.seq_len + 1]
        return self._window(offsets.start, offsets.stop)

    def split(self, fraction: float) -> tuple[Self, Self]:
        cut = held_out_start(len(self.span), fraction)
        return replace(self, span=self.span[:cut]), replace(self, span=self.span[cut - 1 :])

    def _window(self, start: int, stop: int) -> Window:
        documents = np.searchsorted(self.ends, np.arange(start, stop), side="right")
        is_prompt = self.is_prompt is not None and self.is_prompt[start:stop]
        return Window(self.tokens[start:stop], documents, is_prompt)


@dataclass(frozen=True)
class WholeDocuments(Documents):
    """Packs whole documents, so that completions see their prompts. Only longer ones are cut."""

    def __len__(self) -> int:
        return len(self._bounds)

    def example(self, index: int) -> Window:
        return self._window(*self._bounds[index])

    def split(self, fraction: float) -> tuple[Self, Self]:
        if not (cut := self._last_end(held_out_start(len(self.span), fraction))):
            return super().split(fraction)
        return replace(self, span=self.span[:cut]), replace(self, span=self.span[cut:])

    @cached_property
    def _bounds(self) -> np.ndarray:
        bounds, start = array.array("q"), self.span.start
        while start < self.span.stop - 1:
            limit = min(start + self.seq_len + 1, self.span.stop)
            end = self._last_end(limit)
            bounds.extend((start, end if end > start else limit))
            start = end if end > start else limit - 1
        first = self.span[: self.seq_len + 1]
        return np.reshape(bounds or (first.start, first.stop), (-1, 2))

    def _last_end(self, limit: int) -> int:
        count = self.ends.searchsorted(limit, "right")
        return int(self.ends[count - 1]) if count else 0


@dataclass(frozen=True)
class Rows:
    """Ready-made sequences: each row of a 2-D array is one example, and one document."""

    rows: np.ndarray

    def __len__(self) -> int:
        return len(self.rows)

    def example(self, index: int) -> Window:
        return Window(self.rows[index], np.zeros(self.rows.shape[1], int))

    def split(self, fraction: float) -> tuple[Self, Self]:
        cut = held_out_start(len(self), fraction)
        return replace(self, rows=self.rows[:cut]), replace(self, rows=self.rows[cut:])


def open_tokens(folder: Path, seq_len: int, stride: int) -> Corpus:
    manifest = json.loads((folder / _MANIFEST).read_text())
    tokens = np.memmap(folder / _TOKENS, manifest["dtype"], mode="r")
    if manifest["row_length"]:
        return Rows(tokens.reshape(-1, manifest["row_length"]))
    ends = np.load(folder / _ENDS, mmap_mode="r")
    is_prompt = np.memmap(folder / _PROMPTS, bool, mode="r") if manifest.get("prompts") else None
    fields = tokens, ends, range(len(tokens)), seq_len, stride, is_prompt
    if is_prompt is not None and stride == seq_len:
        return WholeDocuments(*fields)
    return Documents(*fields)


class Writer:
    """Writes a token cache in constant memory."""

    def __init__(
        self, folder: Path, vocab_size: int, row_length: int | None, has_prompts: bool
    ) -> None:
        self._folder, self._dtype = folder, "<u2" if vocab_size <= 1 << 16 else "<u4"
        self._manifest = {
            "format": 1,
            "dtype": self._dtype,
            "row_length": row_length,
            "prompts": has_prompts,
        }
        self._names = [_TOKENS, _ENDS, *[_PROMPTS] * has_prompts]
        self._tokens = self._documents = self._last_end = 0

    def __enter__(self) -> Self:
        self._files = {name: (self._folder / name).open("wb") for name in self._names}
        self._write_header()
        return self

    def add(self, ids: np.ndarray, ends: np.ndarray, is_prompt: np.ndarray | None = None) -> None:
        """Appends tokens. `ends` holds the offsets in `ids` at which documents end."""
        self._files[_TOKENS].write(ids.astype(self._dtype).tobytes())
        self._files[_ENDS].write((self._tokens + ends).astype("<i8").tobytes())
        if file := self._files.get(_PROMPTS):
            file.write(bytes(len(ids)) if is_prompt is None else is_prompt.tobytes())
        self._last_end = self._tokens + ends[-1] if len(ends) else self._last_end
        self._tokens, self._documents = self._tokens + len(ids), self._documents + len(ends)

    def add_documents(self, tokens: Tokens) -> None:
        """Appends tokens, which may go on with the last document."""
        ends = np.flatnonzero(tokens.starts)
        self.add(tokens.ids, ends[self._tokens + ends > self._last_end], tokens.unscored)

    def end_document(self) -> None:
        if self._tokens > self._last_end:
            self.add(np.zeros(0), np.zeros(1, int))

    def __exit__(self, *_: object) -> None:
        self._write_header()
        for file in self._files.values():
            with file:
                file.flush()
                os.fsync(file.fileno())
        (self._folder / _MANIFEST).write_text(json.dumps(self._manifest))

    def _write_header(self) -> None:
        """Writes the `.npy` header, which NumPy pads so that it can be rewritten in place."""
        self._files[_ENDS].seek(0)
        header = {"descr": "<i8", "fortran_order": False, "shape": (self._documents,)}
        np.lib.format.write_array_header_1_0(self._files[_ENDS], header)
