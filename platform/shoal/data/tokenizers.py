"""The byte tokenizer and Hugging Face tokenizers."""

import codecs
import hashlib
import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Protocol

import numpy as np

from shoal.data.chat_template import ChatTemplate, Message
from shoal.data.hub import local_path
from shoal.data.tokenizer_config import (
    NAMED_TEMPLATES,
    TEMPLATE,
    TOKEN_MAP,
    TokenizerConfig,
    token_text,
)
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


class TextTokenizer(Tokenizer, Protocol):
    """A tokenizer that also knows its conventions, and can turn tokens back into text."""

    start_tokens: tuple[int, ...]  # it puts these before a text by default: BOS, or nothing
    chat_template: ChatTemplate

    def decode(self, ids: Iterable[int]) -> str:
        """Returns the text, without special tokens."""

    def decode_stream(self, ids: Iterable[int], after: Sequence[int] = ()) -> Iterator[str]:
        """Yields whole characters as soon as `ids` has them. `after` is the tokens before."""

    def encode_prompt(self, text: str) -> list[int]:
        """Returns the text's tokens after the start tokens, unless it spells those out itself."""
        ids: list[int] = self.encode([text])[0].tolist()
        start = list(self.start_tokens)
        return ids if ids[: len(start)] == start else start + ids

    def encode_chat(self, messages: Sequence[Message]) -> list[int]:
        """Returns the tokens of a conversation, and of the prompt for the assistant's reply."""
        text = self.chat_template.render(messages, add_generation_prompt=True)
        return list(self.encode([text])[0].tolist())


class ByteTokenizer(TextTokenizer):
    fingerprint = "bytes"
    vocab_size = 257
    end_token: int | None = 256
    start_tokens: tuple[int, ...] = ()
    chat_template = ChatTemplate({}, {})

    def encode(self, texts: list[str]) -> list[np.ndarray]:
        return [np.frombuffer(text.encode(), np.uint8) for text in texts]

    def decode(self, ids: Iterable[int]) -> str:
        return "".join(self.decode_stream(ids))

    def decode_stream(self, ids: Iterable[int], after: Sequence[int] = ()) -> Iterator[str]:
        pieces = (bytes([token]) for token in ids if token < 256)
        return codecs.iterdecode(pieces, "utf-8", errors="replace")


class HubTokenizer(TextTokenizer):
    def __init__(self, name: str) -> None:
        import tokenizers

        path = local_path("data.tokenizer", name, (*FILES, TOKEN_MAP, TEMPLATE, NAMED_TEMPLATES))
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

        config = TokenizerConfig.read(path.parent)
        self.chat_template = ChatTemplate(config.chat_templates, config.special_tokens)
        self.start_tokens = self._start_tokens(config)
        ends = (token_text(config.settings.get("eos_token")), *_USUAL_ENDS)
        self.end_text = next((end for end in ends if end in vocabulary), None)
        self.end_token = vocabulary[self.end_text] if self.end_text else None

    def encode(self, texts: list[str]) -> list[np.ndarray]:
        encoded = self._tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        return [np.array(each.ids, np.uint32) for each in encoded]

    def decode(self, ids: Iterable[int]) -> str:
        return str(self._tokenizer.decode([int(token) for token in ids]))

    def decode_stream(self, ids: Iterable[int], after: Sequence[int] = ()) -> Iterator[str]:
        from tokenizers.decoders import DecodeStream

        stream, waiting = DecodeStream(list(after), skip_special_tokens=True), []
        for token in map(int, ids):
            waiting.append(token)
            if text := stream.step(self._tokenizer, token):
                waiting.clear()
                yield text
        if rest := self.decode(waiting):  # a character that was cut short
            yield rest

    def _start_tokens(self, config: TokenizerConfig) -> tuple[int, ...]:
        """Asks the post-processor, and then the config, which alone says so for DeepSeek."""
        from tokenizers import Tokenizer, models

        one_word = Tokenizer(models.WordLevel({"word": 0}))
        probe = self._tokenizer.post_process(one_word.encode("word"))
        if added := tuple(probe.ids[: probe.special_tokens_mask.index(0)]):
            return added
        bos = self._tokenizer.token_to_id(config.special_tokens.get("bos_token", ""))
        return (bos,) if config.settings.get("add_bos_token") and bos is not None else ()


def load_tokenizer(name: str) -> TextTokenizer:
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
