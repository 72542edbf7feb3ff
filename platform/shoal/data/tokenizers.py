"""Text to token ids."""

import hashlib
from collections.abc import Iterator
from typing import Protocol, TextIO

import numpy as np

from shoal.data.hub import local_path, read_json
from shoal.errors import JobError

FILES = ("tokenizer.json", "tokenizer_config.json")
_USUAL_ENDS = ("<|endoftext|>", "</s>", "<eos>", "<|end_of_text|>", "[EOS]", "[SEP]")


class Tokenizer(Protocol):
    fingerprint: str
    vocab_size: int
    end_token: int | None

    def encode(self, file: TextIO) -> Iterator[np.ndarray]: ...


class ByteTokenizer:
    fingerprint = "bytes"
    vocab_size = 257
    end_token: int | None = 256

    def encode(self, file: TextIO) -> Iterator[np.ndarray]:
        while text := file.read(1 << 22):
            yield np.frombuffer(text.encode(), np.uint8)


class HubTokenizer:
    def __init__(self, name: str) -> None:
        import tokenizers

        path = local_path("data.tokenizer", name, FILES)
        path = path / FILES[0] if path.is_dir() else path
        try:
            self._tokenizer = tokenizers.Tokenizer.from_file(str(path))
        except Exception as error:  # the library raises a bare Exception
            raise JobError(
                f"data.tokenizer = {name!r}: cannot read {path.name} ({error}); "
                "give bytes, a tokenizer.json or a hub id"
            ) from None
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self.fingerprint = hashlib.sha256(path.read_bytes()).hexdigest()
        vocabulary: dict[str, int] = self._tokenizer.get_vocab()
        self.vocab_size = max(vocabulary.values()) + 1

        settings = path.with_name(FILES[1])
        named = read_json(settings).get("eos_token") if settings.exists() else None
        ends = (named["content"] if isinstance(named, dict) else named, *_USUAL_ENDS)
        self.end_token = next((vocabulary[end] for end in ends if end in vocabulary), None)

    def encode(self, file: TextIO) -> Iterator[np.ndarray]:
        yield np.array(self._tokenizer.encode(file.read(), add_special_tokens=False).ids, np.int64)


def load_tokenizer(name: str) -> Tokenizer:
    return ByteTokenizer() if name == "bytes" else HubTokenizer(name)
