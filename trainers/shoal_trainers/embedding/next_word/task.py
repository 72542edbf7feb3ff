"""Every word of a text is an example, with the words before it as one feature."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from shoal.data import tokenizers
from shoal.data.corpus import Window
from shoal.data.ingest.conventions import Vocabulary
from shoal.data.mixture import Mixture
from shoal.data.sources import text_files, token_source
from shoal.errors import JobError
from shoal.job.data import Data
from shoal.job.spec import Split, StageSpec
from shoal.storage.bucket import SCHEMES
from shoal.trainer import Batch, Source
from shoal_trainers.embedding.config import NextWordConfig, TableConfig
from shoal_trainers.embedding.layers.features import Feature
from shoal_trainers.embedding.next_word.words import WordTokenizer


class NextWord:
    loss_name = "lm"

    def __init__(self, config: NextWordConfig) -> None:
        self._context, self.outputs = config.context, config.vocab_size
        self.tables = [TableConfig(name="words", rows=self.outputs, width=config.embedding_size)]
        self.features = {"context": Feature("words")}
        self.inputs = config.context * config.embedding_size
        self.lookups_per_example = {"words": config.context}
        self._words: WordTokenizer | None = None
        self._tokenizer: str | None = None

    def check(self, data: Data) -> None:
        if data.seq_len not in (self._context, Data().seq_len):
            raise JobError(
                f"data.seq_len = {data.seq_len}: this trainer's examples are model.context = "
                f"{self._context} words long; set that instead"
            )

    def source(self, data: Data, split: Split) -> Source | Mixture:
        """Returns the split's tokens. The first text that is read fixes the vocabulary."""
        self._tokenizer = data.tokenizer
        if not (data.tokenizer or self._words) and (files := text_files(data, split)):
            self._words = WordTokenizer(files, data, self.outputs)
        windows = data.model_copy(update={"seq_len": self._context})
        return token_source(windows, split, Vocabulary(self.outputs, self._words), stride=1)

    def tokenizer_files(self) -> dict[str, bytes]:
        if self._tokenizer:
            return tokenizers.files_of(self._tokenizer)
        return {"vocab.txt": self._words.listing} if self._words else {}

    def blank_example(self) -> Batch:
        return self._batch([Window(np.zeros(1, int), np.zeros(1, int))])

    def examples(self, spec: StageSpec, split: Split) -> Callable[[np.ndarray], Batch]:
        from shoal.data.examples import open_corpus  # checking a job need not wait for Grain
        from shoal.data.sampler import Sampler

        windows = Sampler(spec, split, partial(open_corpus, spec, self._context, 1))
        in_bucket = any(scheme in repr(spec.data) for scheme in SCHEMES)

        def examples(indices: np.ndarray) -> Batch:
            if in_bucket:  # on a disk, threads would cost more than the reads
                windows.read_ahead(indices)
            return self._batch(windows(indices))

        return examples

    def losses(self, logits: jax.Array, labels: jax.Array) -> jax.Array:
        is_label = labels[:, None] == jnp.arange(self.outputs)
        return jax.nn.logsumexp(logits, -1) - jnp.where(is_label, logits, 0).sum(-1)

    def eval_counts(self, logits: jax.Array, batch: Batch) -> jax.Array:
        return jnp.sum(batch["loss_mask"] & (logits.argmax(-1) == batch["label"]))

    def eval_metrics(self, counts: Any, examples: float) -> dict[str, float]:
        return {"eval/accuracy": counts / examples}

    def _batch(self, windows: list[Window]) -> Batch:
        """Pads out the words of earlier documents, and masks the loss of a document's first."""
        words = np.full((len(windows), self._context + 1), -1, np.int32)
        for number, (ids, documents, _) in enumerate(windows):
            own = ids[documents == documents[-1]]
            words[number, -len(own) :] = own
        in_prompt = np.array([np.ravel(window.is_prompt)[-1] for window in windows], bool)
        loss_mask = (words[:, -2] >= 0) & ~in_prompt
        return {"ids.context": words[:, :-1], "label": words[:, -1], "loss_mask": loss_mask}
