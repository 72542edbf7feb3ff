"""`shoal generate`: a saved model's continuation of a text, or its reply in a chat."""

import warnings
from collections.abc import Callable, Iterator
from functools import cached_property
from numbers import Integral
from typing import Any

from shoal.errors import JobError
from shoal.inference.protocol import Decoder, Generates
from shoal.inference.request import as_job, in_command_terms, job_keys
from shoal.inference.sampling import Sampler
from shoal.inference.saved_model import SavedModel, on_this_machine
from shoal.inference.text import Prompt, TextFormat, is_chat
from shoal.job.loading import Overrides
from shoal.job.overrides import merged
from shoal.pretrained.pins import Pins
from shoal.storage.paths import AnyPathLike
from shoal.trainer import build_trainer

_ACCEPTED = (
    "model",
    "data.tokenizer",
    "data.end_token",
    "data.chat_template",
    "data.chat_date",
    "cluster.accelerator",
    "trainer",
)


def generate(
    model: AnyPathLike, prompt: Prompt, overrides: Overrides | None = None, **options: Any
) -> dict[str, Any]:
    """Loads a model, and calls `Generator.generate` with the prompt and the options."""
    return Generator(model, overrides).generate(prompt, **options)


class Generator:
    """A model that stays on one device of this machine, for any number of prompts.

    `model` is a run, one of its checkpoints, a Hugging Face folder or a hub id.
    """

    def __init__(self, model: AnyPathLike, overrides: Overrides | None = None) -> None:
        # No batch is made, so the length only has to be one that every model accepts.
        fixed = {"cluster": {"devices_per_host": 1}, "data": {"seq_len": 1}}
        job = as_job(on_this_machine(merged(job_keys(model, overrides, _ACCEPTED), fixed)))
        self._pins = Pins()  # so that all of a hub id's files come from one commit
        with in_command_terms(), self._pins:
            if not isinstance(trainer := build_trainer(job), Generates):
                raise JobError(
                    f"trainer = {job.trainer!r} has no decoder method, which shoal generate "
                    "needs; give a language model"
                )
            self._trainer: Generates = trainer
            self._saved = SavedModel(trainer, job)
            self._text = TextFormat(job.data, trainer.vocabulary, trainer.companions(job.data))

    def generate(
        self,
        prompt: Prompt,
        *,
        chat: bool = False,
        max_tokens: int = 256,
        temperature: float | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        on_text: Callable[[str], object] | None = None,
    ) -> dict[str, Any]:
        """Returns the new `tokens` and their `text`. An end token is the last, and has no text.

        With `chat`, a text is the user's message. `on_text` gets each piece as soon as it exists.
        """
        if not (isinstance(max_tokens, Integral) and max_tokens > 0):
            raise JobError(f"max_tokens = {max_tokens}: should be a whole number, 1 or above")
        sampler, tokens, pieces = Sampler(temperature, top_p, seed), [], []
        if chat and isinstance(prompt, str):
            prompt = [{"role": "user", "content": prompt}]
        ids = self._text.encode(prompt)

        def new_tokens() -> Iterator[int]:
            decoding, fed = self._decoder.begin(len(ids) + max_tokens), ids
            for _ in range(max_tokens):
                if len(ids) + len(tokens) == max(len(ids), self._trainer.context_length + 1):
                    self._warn_about_length(len(ids) + len(tokens))
                tokens.append(token := sampler(decoding.feed(fed)))
                if token in self._text.end_tokens:
                    return
                yield token
                fed = [token]

        # A continuation's first space depends on the tokens before it. A reply starts afresh.
        before = () if is_chat(prompt) else ids
        for piece in self._text.tokenizer.decode_stream(new_tokens(), before):
            pieces.append(piece)
            if on_text:
                on_text(piece)
        return {"tokens": tokens, "text": "".join(pieces)}

    @cached_property
    def _decoder(self) -> Decoder:
        """The weights are read last, so that a mistake in the prompt costs no download."""
        with in_command_terms(), self._pins:
            return self._trainer.decoder(self._saved.load(), self._saved.layout, self._saved.jit)

    def _warn_about_length(self, length: int) -> None:
        warnings.warn(
            f"the text has reached {length} tokens, and the model was made for at most "
            f"{self._trainer.context_length}; what follows may be poor",
            stacklevel=2,
        )
