"""Click prediction. An example has categorical ids, numeric features, and a label of 0 or 1."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from shoal.data.corpus import Corpus
from shoal.data.mixture import Mixture
from shoal.data.sources import source_or_mixture
from shoal.errors import JobError
from shoal.job.data import Data
from shoal.job.spec import SourceCursor, Split, StageSpec
from shoal.trainer import Batch, Source
from shoal_trainers.embedding.clicks.records import feature_name, open_records, record_type
from shoal_trainers.embedding.config import ClicksConfig
from shoal_trainers.embedding.layers.features import Feature

# The AUC comes from a histogram over asinh(logit), since histograms add up over batches.
_BINS, _RANGE = 1 << 15, 4.0


class Clicks:
    loss_name, outputs = "click", 1

    def __init__(self, config: ClicksConfig) -> None:
        self._config, self._kind, self.tables = config, record_type(config), config.tables
        self.features = {
            feature_name(n): Feature(f.table, f.combiner) for n, f in enumerate(config.features)
        }
        widths = {table.name: table.width for table in config.tables}
        self.inputs = sum(widths[f.table] for f in config.features) + len(config.numeric)
        self.lookups_per_example = {
            name: sum(f.max_ids for f in config.features if f.table == name) for name in widths
        }

    def check(self, data: Data) -> None:
        for key in ("seq_len", "column", "token_dtype", "tokenizer", "end_token"):
            is_one = key == "seq_len" and data.seq_len == 1
            if (value := getattr(data, key)) != getattr(Data(), key) and not is_one:
                raise JobError(
                    f"data.{key} = {value!r}: model.task = clicks reads no text; remove it"
                )

    def source(self, data: Data, split: Split) -> Source | Mixture:
        from shoal_trainers.embedding.clicks.source import ClickSource  # workers need no PyArrow

        if (sources := getattr(data, split)) is None:
            raise JobError(f"data.{split} is missing: give Parquet or CSV files")
        min_examples = 1 + isinstance(data.eval, float)
        single = partial(ClickSource, self._config, data, f"data.{split}", min_examples)
        return source_or_mixture(sources, single)

    def tokenizer_files(self) -> dict[str, bytes]:
        return {}

    def blank_example(self) -> Batch:
        return self._batch([bytes(self._kind.itemsize)])

    def examples(self, spec: StageSpec, split: Split) -> Callable[[np.ndarray], Batch]:
        from shoal.data.sampler import Sampler  # checking a job need not wait for Grain

        def open_corpus(cursor: SourceCursor) -> Corpus:
            return open_records(self._kind, spec.data_root / cursor.fingerprint, spec.data)

        records = Sampler(spec, split, open_corpus)
        return lambda indices: self._batch(records(indices))

    def losses(self, logits: jax.Array, labels: jax.Array) -> jax.Array:
        return optax.sigmoid_binary_cross_entropy(logits[:, 0], labels)

    def eval_counts(self, logits: jax.Array, batch: Batch) -> jax.Array:
        """Returns a histogram of the logits for each label, of shape [label, bin]."""
        scaled = (jnp.arcsinh(logits[:, 0]) + _RANGE) / (2 * _RANGE)
        bins = jnp.clip(scaled * _BINS, 0, _BINS - 1).astype(int)
        slots = jnp.where(batch["loss_mask"], batch["label"].astype(int) * _BINS + bins, 2 * _BINS)
        counts = jnp.zeros(2 * _BINS, int).at[jax.reshard(slots, jax.P())].add(1, mode="drop")
        return counts.reshape(2, _BINS)

    def eval_metrics(self, counts: Any, examples: float) -> dict[str, float]:
        negatives, positives = counts
        if not (pairs := negatives.sum() * positives.sum()):
            return {}
        return {"eval/auc": positives @ (negatives.cumsum() - negatives / 2) / pairs}

    def _batch(self, examples: list[bytes]) -> Batch:
        records = np.frombuffer(b"".join(examples), self._kind)
        batch = {name: records[name] for name in self._kind.names or ()}
        return batch | {"loss_mask": np.ones(len(records), bool)}
