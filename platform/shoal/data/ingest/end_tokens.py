"""Chooses the tokens that end documents, from what the job, the tokenizer and the model say."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from shoal.data.tokenizers import ByteTokenizer, HubTokenizer, Tokenizer
from shoal.job.data import Data


class SeenIds(Protocol):
    """What a look at a token file found."""

    @property
    def highest_id(self) -> int: ...

    @property
    def last_id(self) -> int | None: ...

    @property
    def end_tokens(self) -> Sequence[int]:
        """Those of the candidates that occur."""


@dataclass(frozen=True)
class EndTokens:
    data: Data
    tokenizer: Tokenizer | None  # None for token files from a tokenizer that nothing names
    of_model: tuple[int, ...]
    vocab_size: int

    @property
    def for_text(self) -> int | None:
        """The token that is appended to each document of text."""
        given, model = self.data.end_token, self.of_model
        if not isinstance(hub := self.tokenizer, HubTokenizer):
            known = (given, hub.end_token if hub else None, *model)
        elif self.data.tokenization_version == 1:
            known = (given, hub.version_1_end_token, *model)
        else:
            known = (given, hub.declared_end_token, *model, hub.usual_end_token)
        return next((token for token in known if token is not None), None)

    @property
    def candidates(self) -> tuple[int, ...]:
        """The tokens to look for in token files."""
        known = (*self._declared, self.usual, ByteTokenizer.end_token)
        return tuple(sorted({token for token in known if token is not None}))

    def in_token_files(self, scans: Sequence[SeenIds]) -> tuple[int, ...]:
        """Returns the tokens after which a document in these files ends."""
        if (end := self.for_text) is None and not self.tokenizer:
            # 256 ends a document only if the ids can all be bytes.
            highest = max(scan.highest_id for scan in scans)
            could_be_bytes = highest < ByteTokenizer.vocab_size <= self.vocab_size
            end = ByteTokenizer.end_token if could_be_bytes else None
        if self.data.end_token is not None or self.data.tokenization_version == 1:
            return () if end is None else (end,)
        found = {token for scan in scans for token in scan.end_tokens}
        declared = tuple(token for token in self._declared or [end] if token in found)
        # An instruct model's end token closes a turn. Corpora keep the base model's.
        usual = self.usual
        if usual in found and (not declared or any(scan.last_id == usual for scan in scans)):
            return (usual,)
        return declared

    def text_notices(self) -> Iterator[str]:
        hub, end = self.tokenizer, self.for_text
        if not isinstance(hub, HubTokenizer) or self.data.end_token is not None:
            return
        if end != hub.declared_end_token and end not in self.of_model:
            yield (
                f"the tokenizer names no end token, so documents end with {self._named(end)}, "
                "a guess from its name; set data.end_token to confirm or change that"
            )
        elif self.of_model and end not in self.of_model:
            yield (
                f"documents end with the tokenizer's {self._named(end)}, which is not the model's "
                f"eos_token_id ({self.of_model[0]}); set data.end_token to choose"
            )

    def token_file_notices(self, about: str, scans: Sequence[SeenIds]) -> Iterator[str]:
        found = {token for scan in scans for token in scan.end_tokens}
        ends, expected = self.in_token_files(scans), self.for_text
        if expected is not None and found.isdisjoint(ends):
            yield (
                f"{about}: the end token {self._named(expected)} never occurs in its token files, "
                "so each is one document; if another token ends documents, set data.end_token, "
                "and if the files are Megatron's, put each .idx beside its .bin"
            )
        elif expected is not None and expected not in ends:
            yield (
                f"{about}: documents in its token files end at {self._named(ends[0])}, not at "
                f"{self._named(expected)}; set data.end_token to change that"
            )

    @property
    def _declared(self) -> tuple[int, ...]:
        own = [] if self.for_text is None else [self.for_text]
        return tuple(dict.fromkeys([*own, *self.of_model]))

    @property
    def usual(self) -> int | None:
        return self.tokenizer.usual_end_token if isinstance(self.tokenizer, HubTokenizer) else None

    def _named(self, token: int | None) -> str:
        hub = self.tokenizer
        text = isinstance(hub, HubTokenizer) and hub.backend.id_to_token(token)
        return f"{token} ({text})" if text else str(token)
