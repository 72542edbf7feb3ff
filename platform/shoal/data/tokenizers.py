"""The byte tokenizer and Hugging Face tokenizers."""

import array
import codecs
import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from shoal.data.chat_template import ChatTemplate, Message
from shoal.data.tokenizer_config import (
    NAMED_TEMPLATES,
    TEMPLATE,
    TOKEN_MAP,
    TokenizerConfig,
    token_text,
)
from shoal.errors import JobError
from shoal.pretrained.location import Folder
from shoal.pretrained.pins import local_path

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


class TextTokenizer(ABC):
    """A tokenizer that also knows its conventions, and can turn tokens back into text."""

    fingerprint: str
    vocab_size: int
    end_token: int | None
    start_tokens: tuple[int, ...]  # it puts these before a text by default: BOS, or nothing
    chat_template: ChatTemplate
    backend: Any  # a `tokenizers.Tokenizer` that adds no token

    @abstractmethod
    def encode(self, texts: list[str]) -> list[np.ndarray]: ...

    @abstractmethod
    def decode(self, ids: Iterable[int]) -> str:
        """Returns the text, without special tokens."""

    @abstractmethod
    def decode_stream(self, ids: Iterable[int], after: Sequence[int] = ()) -> Iterator[str]:
        """Yields whole characters as soon as `ids` has them. `after` is the tokens before."""

    @property
    def special_tokens(self) -> dict[str, int]:
        added = self.backend.get_added_tokens_decoder()
        return {token.content: number for number, token in added.items() if token.special}

    def spell_out(self, ids: Sequence[int]) -> str:
        """Returns the text, with its special tokens."""
        return str(self.backend.decode(ids, skip_special_tokens=False))

    def encode_with_offsets(self, texts: list[str]) -> list[tuple[np.ndarray, np.ndarray]]:
        """Returns each text's ids, and the start and end of each id's characters."""
        return [
            (np.array(each.ids, np.uint32), np.reshape(each.offsets, (-1, 2)))
            for each in self.backend.encode_batch(texts, add_special_tokens=False)
        ]

    def encode_prompt(self, text: str) -> list[int]:
        """Returns the text's tokens after the start tokens, unless it spells those out itself."""
        ids: list[int] = self.encode([text])[0].tolist()
        start = list(self.start_tokens)
        return ids if ids[: len(start)] == start else start + ids

    def encode_chat(self, messages: Sequence[Message]) -> list[int]:
        """Returns the tokens of a conversation, and of the prompt for the assistant's reply."""
        text = self.chat_template.render(messages, add_generation_prompt=True)
        return list(self.backend.encode(text, add_special_tokens=False).ids)


class ByteTokenizer(TextTokenizer):
    fingerprint = "bytes"
    vocab_size = 257
    end_token: int | None = 256
    start_tokens: tuple[int, ...] = ()
    chat_template = ChatTemplate({}, {"eos_token": _USUAL_ENDS[0]})

    @cached_property
    def backend(self) -> Any:
        from tokenizers import Tokenizer, decoders, models

        # No text is in the vocabulary, so all of it falls back on the tokens for bytes.
        vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)}
        tokenizer = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
        tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
        tokenizer.add_special_tokens([_USUAL_ENDS[0]])
        return tokenizer

    def encode(self, texts: list[str]) -> list[np.ndarray]:
        return [np.frombuffer(text.encode(), np.uint8) for text in texts]

    def decode(self, ids: Iterable[int]) -> str:
        return "".join(self.decode_stream(ids))

    def spell_out(self, ids: Sequence[int]) -> str:
        end = _USUAL_ENDS[0].encode()
        return b"".join(bytes([n]) if n < 256 else end for n in ids).decode(errors="replace")

    def decode_stream(self, ids: Iterable[int], after: Sequence[int] = ()) -> Iterator[str]:
        pieces = (bytes([token]) for token in ids if token < 256)
        return codecs.iterdecode(pieces, "utf-8", errors="replace")


class HubTokenizer(TextTokenizer):
    def __init__(self, name: str) -> None:
        import tokenizers

        path = local_path("data.tokenizer", name, (*FILES, TOKEN_MAP, TEMPLATE, NAMED_TEMPLATES))
        path = path / FILES[0] if path.is_dir() else path
        try:
            self.backend = tokenizers.Tokenizer.from_file(str(path))
        except Exception as error:  # the library raises a bare Exception
            raise JobError(
                f"data.tokenizer = {name!r}: cannot read {path.name} ({error}); "
                "give bytes, a tokenizer.json or a hub id"
            ) from None
        self.backend.no_truncation()
        self.backend.no_padding()
        self.fingerprint = hashlib.sha256(path.read_bytes()).hexdigest()
        vocabulary: dict[str, int] = self.backend.get_vocab()
        self.vocab_size = max(vocabulary.values()) + 1

        config = TokenizerConfig.read(path.parent)
        self.chat_template = ChatTemplate(config.chat_templates, config.special_tokens)
        self.start_tokens = self._start_tokens(config)
        self.backend.post_processor = None  # it would trim the spaces off offsets

        def first_of(*texts: str | None) -> int | None:
            return next((vocabulary[text] for text in texts if text in vocabulary), None)

        special = self.special_tokens
        self.declared_end_token = first_of(config.special_tokens.get("eos_token"))
        self.pad_token = first_of(config.special_tokens.get("pad_token"))
        self.usual_end_token = first_of(*sorted(_USUAL_ENDS, key=lambda end: end not in special))
        declared = self.declared_end_token
        self.end_token = self.usual_end_token if declared is None else declared
        self.version_1_end_token = first_of(
            token_text(config.settings.get("eos_token")), *_USUAL_ENDS
        )

    def encode(self, texts: list[str]) -> list[np.ndarray]:
        encoded = self.backend.encode_batch_fast(texts, add_special_tokens=False)
        # `array` converts a list several times as fast as NumPy does.
        return [np.frombuffer(array.array("I", each.ids), np.uint32) for each in encoded]

    def decode(self, ids: Iterable[int]) -> str:
        return str(self.backend.decode([int(token) for token in ids]))

    def decode_stream(self, ids: Iterable[int], after: Sequence[int] = ()) -> Iterator[str]:
        from tokenizers.decoders import DecodeStream

        stream, waiting = DecodeStream(list(after), skip_special_tokens=True), []
        for token in map(int, ids):
            waiting.append(token)
            if text := stream.step(self.backend, token):
                waiting.clear()
                yield text
        if rest := self.decode(waiting):  # a character that was cut short
            yield rest

    def _start_tokens(self, config: TokenizerConfig) -> tuple[int, ...]:
        """Asks the post-processor, and then the config, which alone says so for DeepSeek."""
        from tokenizers import Tokenizer, models

        one_word = Tokenizer(models.WordLevel({"word": 0}))
        probe = self.backend.post_process(one_word.encode("word"))
        if added := tuple(probe.ids[: probe.special_tokens_mask.index(0)]):
            return added
        bos = self.backend.token_to_id(config.special_tokens.get("bos_token", ""))
        return (bos,) if config.settings.get("add_bos_token") and bos is not None else ()


def load_tokenizer(name: str) -> TextTokenizer:
    return ByteTokenizer() if name == "bytes" else HubTokenizer(name)


def files_of(name: str, end_token: int | None = None) -> dict[str, bytes]:
    """Returns the tokenizer's files by name, in the form that transformers reads.

    If it has no config, it gets one that names `end_token`, or else its own end token.
    """
    tokenizer = load_tokenizer(name)
    if name == "bytes":
        files = {FILES[0]: tokenizer.backend.to_str().encode()}
    elif (path := local_path("data.tokenizer", name, (*ALL_FILES, NAMED_TEMPLATES))).is_dir():
        files = files_in(path, (*ALL_FILES, NAMED_TEMPLATES))
    else:
        files = files_in(path.parent, (FILES[1], TOKEN_MAP, TEMPLATE, NAMED_TEMPLATES))
        files[FILES[0]] = path.read_bytes()
    end_token = tokenizer.end_token if end_token is None else end_token
    end_text = None if end_token is None else tokenizer.backend.id_to_token(end_token)
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": end_text}
    return {FILES[1]: json.dumps(settings, indent=2).encode()} | files


def files_in(folder: Path, patterns: tuple[str, ...] = ALL_FILES) -> dict[str, bytes]:
    return {name: (folder / name).read_bytes() for name in Folder(folder).matching(patterns)}
