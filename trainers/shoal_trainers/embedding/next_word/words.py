"""A word-level tokenizer, whose vocabulary is the most frequent words of the training text."""

import hashlib
import heapq
import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence

import numpy as np

from shoal.data.ingest.documents import Document, read_documents
from shoal.errors import JobError
from shoal.job.data import Columns
from shoal.storage.paths import AnyPath

_WORD = re.compile(r"\w+(?:'\w+)*|[^\w\s]")
_SPECIAL = ("<unknown>", "<end>")  # `_WORD` never finds these


class WordTokenizer:
    end_token: int | None = 1

    def __init__(self, files: Sequence[AnyPath], column: Columns | None, max_size: int) -> None:
        counts = Counter[str]()
        for file in files:
            for record in read_documents(file, column, with_chats=False):
                if not isinstance(record, Document):
                    raise JobError(
                        f"{record.where}: it is a chat; set data.tokenizer, or give text"
                    )
                for text in itertools.chain([record.prompt], record.blocks):
                    counts.update(_words(text))
        common = heapq.nsmallest(
            max_size - len(_SPECIAL), counts, lambda word: (-counts[word], word)
        )
        self._ids = {word: number for number, word in enumerate((*_SPECIAL, *common))}
        self.listing = "".join(f"{word}\n" for word in self._ids).encode()
        self.vocab_size = len(self._ids)
        self.fingerprint = hashlib.sha256(self.listing).hexdigest()

    def encode(self, texts: list[str]) -> list[np.ndarray]:
        return [np.array([self._ids.get(w, 0) for w in _words(text)], np.uint32) for text in texts]


def _words(text: str) -> list[str]:
    return _WORD.findall(unicodedata.normalize("NFC", text.lower()))
