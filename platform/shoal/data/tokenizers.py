"""The byte tokenizer and Hugging Face tokenizers."""

import hashlib
import json
from pathlib import Path
from typing import Protocol

import numpy as np

from shoal.data.hub import local_path, read_json
from shoal.errors import JobError

FILES = ("tokenizer.json", "tokenizer_config.json")
OTHER_KINDS = {"tiktoken.model", "tokenizer.model", "vocab.json"}
_FOR_OTHER_PROGRAMS = (
    "added_tokens.json",
    "chat_template.*",
    "generation_config.json",
    "merges.txt",
    "special_tokens_map.json",
    "tokenization_*.py",
)
ALL_FILES = (*FILES, *sorted(OTHER_KINDS), *_FOR_OTHER_PROGRAMS)
_USUAL_ENDS = ("<|endoftext|>", "</s>", "<eos>", "<|end_of_text|>", "[EOS]", "[SEP]")


class Tokenizer(Protocol):
    fingerprint: str
    vocab_size: int
    end_token: int | None

    def encode(self, texts: list[str]) -> list[np.ndarray]: ...


class ByteTokenizer:
    fingerprint = "bytes"
    vocab_size = 257
    end_token: int | None = 256

    def encode(self, texts: list[str]) -> list[np.ndarray]:
        return [np.frombuffer(text.encode(), np.uint8) for text in texts]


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
        self.end_text = next((end for end in ends if end in vocabulary), None)
        self.end_token = vocabulary[self.end_text] if self.end_text else None

    def encode(self, texts: list[str]) -> list[np.ndarray]:
        encoded = self._tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        return [np.array(each.ids, np.uint32) for each in encoded]


def load_tokenizer(name: str) -> Tokenizer:
    return ByteTokenizer() if name == "bytes" else HubTokenizer(name)


def files_of(name: str) -> dict[str, bytes]:
    """Returns the tokenizer's files by name, in the form that transformers reads."""
    if name == "bytes":
        return _byte_files()
    path = local_path("data.tokenizer", name, ALL_FILES)
    if path.is_dir():
        files = files_in(path)
    else:
        files = files_in(path.parent, FILES[1:]) | {FILES[0]: path.read_bytes()}
    tokenizer = HubTokenizer(name)
    return {FILES[1]: _settings(tokenizer.end_text)} | files


def files_in(folder: Path, patterns: tuple[str, ...] = ALL_FILES) -> dict[str, bytes]:
    found = (file for pattern in patterns for file in folder.glob(pattern) if file.is_file())
    return {file.name: file.read_bytes() for file in found}


def _byte_files() -> dict[str, bytes]:
    from tokenizers import Tokenizer, decoders, models

    # No text is in the vocabulary, so all of it falls back on the tokens for bytes.
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    tokenizer.add_special_tokens([_USUAL_ENDS[0]])
    return {FILES[0]: tokenizer.to_str().encode(), FILES[1]: _settings(_USUAL_ENDS[0])}


def _settings(end_text: str | None) -> bytes:
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": end_text}
    return json.dumps(settings, indent=2).encode()
