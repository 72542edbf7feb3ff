"""A tokenizer of whole words: the commonest ones of a training text."""

import hashlib
import heapq
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TextIO

import numpy as np

from shoal.text import open_text

_WORD = re.compile(r"\w+(?:'\w+)*|[^\w\s]")
_SPECIAL = ("<unknown>", "<end>")  # `_WORD` never finds these


class WordTokenizer:
    end_token: int | None = 1

    def __init__(self, files: Sequence[Path], most: int) -> None:
        counts = Counter[str]()
        for file in files:
            with open_text(file) as text:
                for words in _blocks(text):
                    counts.update(words)
        common = heapq.nsmallest(most - len(_SPECIAL), counts, lambda word: (-counts[word], word))
        self._ids = {word: number for number, word in enumerate((*_SPECIAL, *common))}
        self.listing = "".join(f"{word}\n" for word in self._ids).encode()
        self.vocab_size = len(self._ids)
        self.fingerprint = hashlib.sha256(self.listing).hexdigest()

    def encode(self, file: TextIO) -> Iterator[np.ndarray]:
        for words in _blocks(file):
            yield np.array([self._ids.get(word, 0) for word in words], np.int64)


def _blocks(file: TextIO) -> Iterator[list[str]]:
    while lines := file.readlines(1 << 20):
        yield _WORD.findall(unicodedata.normalize("NFC", "".join(lines).lower()))
