"""The tokenizer, special tokens and chat template that a job, its tokenizer and its model give."""

from dataclasses import dataclass, replace
from datetime import date, datetime, time
from functools import cached_property

from shoal.data.chat_template import ChatTemplate
from shoal.data.ingest.end_tokens import EndTokens
from shoal.data.ingest.replies import ReplyFinder
from shoal.data.ingest.tokenize import Encoder
from shoal.data.tokenizer_config import load_chat_templates
from shoal.data.tokenizers import HubTokenizer, TextTokenizer, Tokenizer, load_tokenizer
from shoal.errors import JobError
from shoal.job.data import TOKENIZATION_VERSION, Data


@dataclass(frozen=True)
class Vocabulary:
    """The model's vocabulary size, and its own tokenizer and special tokens if it has them."""

    size: int
    tokenizer: str | Tokenizer | None = None  # `data.tokenizer` takes precedence
    end_tokens: tuple[int, ...] = ()
    start_token: int | None = None  # only if the job asks for one
    pad_token: int | None = None


class Conventions:
    def __init__(self, data: Data, vocabulary: Vocabulary) -> None:
        self._data, self._vocabulary = data, vocabulary
        self._named = data.tokenizer or vocabulary.tokenizer
        size = vocabulary.size
        if self._named:
            self.encoder.check_fits(self._named)
        for key, token in (("pad_token", data.pad_token), ("end_token", self.for_ids.for_text)):
            if token is not None and token >= size:
                name = "model.eos_token_id" if getattr(data, key) is None else f"data.{key}"
                raise JobError(
                    f"{name} = {token} is past model.vocab_size = {size}; give an id below it"
                )

    @cached_property
    def tokenizer(self) -> Tokenizer:
        name = self._named or "bytes"
        return load_tokenizer(name) if isinstance(name, str) else name

    @cached_property
    def for_text(self) -> EndTokens:
        vocabulary = self._vocabulary
        return EndTokens(self._data, self.tokenizer, vocabulary.end_tokens, vocabulary.size)

    @cached_property
    def for_ids(self) -> EndTokens:
        """Ready token ids need not be bytes, just because the job names no tokenizer."""
        return self.for_text if self._named else replace(self.for_text, tokenizer=None)

    @cached_property
    def pad_token(self) -> int | None:
        own = self.tokenizer.pad_token if isinstance(self.tokenizer, HubTokenizer) else None
        known = (self._data.pad_token, own, self._vocabulary.pad_token)
        return next((token for token in known if token is not None), None)

    @cached_property
    def encoder(self) -> Encoder:
        return Encoder(
            self.tokenizer,
            self.for_text.for_text,
            self._data.tokenization_version or TOKENIZATION_VERSION,
            self._vocabulary.size,
            self._reply_finder(),
            self.for_ids.for_text,
            self.pad_token,
            self.for_text.usual if self._data.end_token is None else None,
        )

    def for_display(self, has_text: bool) -> TextTokenizer | None:
        """Returns the tokenizer that can decode a source's tokens, if one is known."""
        tokenizer = self.tokenizer if has_text or self._named else None
        return tokenizer if isinstance(tokenizer, TextTokenizer) else None

    def text_notices(self) -> list[str]:
        wanted, added = self._vocabulary.start_token, self.encoder.start_tokens
        notices = []
        if replace(self.encoder, version=TOKENIZATION_VERSION).start_tokens != added:
            notices.append(
                "documents get no start token, though the tokenizer has one: the run has "
                "data.tokenization_version = 1, as those of Shoal 0.1 do"
            )
        elif wanted is not None and wanted not in added:
            notices.append(
                f"model.bos_token_id = {wanted} has no effect on training: the tokenizer does not "
                "put it before a text; if the model expects it, include it in the data"
            )
        return [*notices, *self.for_text.text_notices()]

    def _reply_finder(self) -> ReplyFinder | None:
        if not isinstance(tokenizer := self.tokenizer, TextTokenizer):
            return None
        template = chat_template_of(self._data, tokenizer)
        return ReplyFinder(template, list(tokenizer.special_tokens))


def chat_template_of(data: Data, tokenizer: TextTokenizer) -> ChatTemplate:
    """Returns the tokenizer's, with the job's own sources and date."""
    own, now = tokenizer.chat_template, datetime.combine(data.chat_date or date.today(), time())
    sources = load_chat_templates(data.chat_template) if data.chat_template else own.sources
    return replace(own, sources=sources, now=now)
