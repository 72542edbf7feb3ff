"""How a saved model's prompts become tokens, and which tokens end its texts."""

import json
import warnings
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

from shoal.data.chat_template import Message
from shoal.data.ingest.conventions import Vocabulary, chat_template_of
from shoal.data.tokenizers import load_tokenizer
from shoal.errors import JobError
from shoal.job.data import Data

Prompt = str | Sequence[Message] | Sequence[int]  # a text, a conversation, or token ids
_GENERATION_CONFIG = "generation_config.json"


class TextFormat:
    def __init__(self, data: Data, vocabulary: Vocabulary, files: Mapping[str, bytes]) -> None:
        """`files` are those that came with the model's weights."""
        name, self._size = data.tokenizer or vocabulary.tokenizer, vocabulary.size
        self.tokenizer = tokenizer = load_tokenizer(str(name or "bytes"))
        self._has_tokenizer = bool(name)
        if data.tokenization_version == 1:  # such a run saw no start token
            tokenizer.start_tokens = ()
        tokenizer.chat_template = chat_template_of(data, tokenizer)
        own = [data.end_token, tokenizer.end_token if name else None]
        self.end_tokens = {*vocabulary.end_tokens, *_published_ends(files), *own} - {None}

    def encode(self, prompt: Any) -> list[int]:
        if isinstance(prompt, str):
            ids = self.tokenizer.encode_prompt(self._checked(prompt))
        elif is_chat(prompt):
            for message in prompt:
                self._checked(str(message.get("content")))
            ids = self.tokenizer.encode_chat(prompt)
        elif all(isinstance(token, Integral) for token in prompt):
            ids = [int(token) for token in prompt]
        else:
            raise JobError("PROMPT should be a text, token ids, or messages with role and content")
        if not ids:
            raise JobError("PROMPT is empty, and the model has no start token; give some text")
        if outside := [token for token in ids if not 0 <= token < self._size]:
            raise JobError(
                f"PROMPT has the token {outside[0]}, but model.vocab_size = {self._size}; "
                "set data.tokenizer to the model's own tokenizer"
            )
        return ids

    def _checked(self, text: str) -> str:
        if not self._has_tokenizer and self._size > self.tokenizer.vocab_size:
            warnings.warn(
                "MODEL has no tokenizer.json, so the prompt is read as bytes; if that is wrong, "
                "set data.tokenizer",
                stacklevel=2,
            )
        try:
            return text.encode().decode()
        except UnicodeError as error:
            raise JobError(f"PROMPT is not UTF-8 ({error}); convert it") from None


def is_chat(prompt: Prompt) -> bool:
    return len(prompt) > 0 and all(isinstance(each, Mapping) and "role" in each for each in prompt)


def _published_ends(files: Mapping[str, bytes]) -> list[int]:
    try:
        ends = json.loads(files.get(_GENERATION_CONFIG, "{}")).get("eos_token_id")
    except (ValueError, AttributeError) as error:
        raise JobError(
            f"MODEL's {_GENERATION_CONFIG} is not a JSON object ({error}); repair or remove it"
        ) from None
    return [end for end in (ends if isinstance(ends, list) else [ends]) if isinstance(end, int)]
