"""The loss of a saved model over all of each data set."""

import math
import tempfile
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding
from jax.stages import Compiled

from shoal.compilation.cached import load_or_compile
from shoal.compilation.options import compiler_options
from shoal.compilation.program import Program
from shoal.data.ingest.progress import progress
from shoal.errors import JobError
from shoal.inference.protocol import Scorer, Scores
from shoal.inference.request import Keys, as_job, in_command_terms
from shoal.inference.saved_model import SavedModel, on_this_machine
from shoal.inference.whole import WholeSet
from shoal.job.overrides import merged
from shoal.trainer import Batch, Model, build_trainer

_USUAL_SEQ_LEN = 2048  # for a model that no run gave a length
_TOKENS_PER_DEVICE = {"cpu": 2048, "gpu": 16384, "tpu": 16384}  # in a batch


def evaluate(keys: Keys, sets: Mapping[str, Any]) -> dict[str, Any]:
    """`sets` maps names to values of `data.train`. All are checked before any weight is read."""
    with in_command_terms(), tempfile.TemporaryDirectory(prefix="shoal-eval-") as scratch:
        job = as_job(keys := on_this_machine(keys))
        if not isinstance(trainer := build_trainer(job), Scores):
            raise JobError(
                f"trainer = {job.trainer!r} has no scorer method, which shoal eval needs; "
                "set data.eval in the job instead"
            )
        seq_len = keys.get("data", {}).get("seq_len") or min(trainer.context_length, _USUAL_SEQ_LEN)
        per_device = max(1, _TOKENS_PER_DEVICE[job.cluster.accelerator] // seq_len)
        sizes = {"seq_len": seq_len, "batch_size": per_device * job.cluster.devices_per_host}
        keys = merged({"data": sizes}, keys)
        saved = SavedModel(trainer, as_job(keys))
        scorer = trainer.scorer(saved.spec, saved.layout)
        prepared = {
            name: WholeSet(saved, as_job(merged(keys, {"data": {"train": given}})), Path(scratch))
            for name, given in sets.items()
        }
        evaluator = _Evaluator(saved, scorer, saved.load())
        return {"sets": [evaluator.score(name, each) for name, each in prepared.items()]}


class _Evaluator:
    def __init__(self, saved: SavedModel, scorer: Scorer, model: Model) -> None:
        self._saved, self._scorer, self._model = saved, scorer, model
        self._executables: dict[str, Compiled] = {}  # by the batch's shapes

    def score(self, name: str, examples: WholeSet) -> dict[str, Any]:
        layout, totals = self._saved.layout, defaultdict[str, float](float)
        with progress(f"Scoring {name}", len(examples)) as advance:
            for batch in examples.batches(layout.rows):
                count, rows = len(next(iter(batch.values()))), layout.rows
                if count == len(examples):  # the only batch need not have the usual shape
                    shares = layout.rows // layout.microbatch_size
                    batch, rows = self._scorer.trimmed(batch), shares * math.ceil(count / shares)
                for key, value in self._sums(_padded(batch, rows)).items():
                    totals[key] += float(value)
                advance(count)
        if not (tokens := round(totals.pop("tokens", 0))):
            raise JobError(f"DATA = {name!r} has no token to score; name other files")
        return {"name": name, "tokens": tokens} | {k: total / tokens for k, total in totals.items()}

    def _sums(self, batch: Batch) -> dict[str, Any]:
        saved, mesh = self._saved, self._saved.mesh
        batch = jax.device_put(batch, NamedSharding(mesh, jax.P(saved.layout.batch_axes)))
        if (shapes := str(jax.tree.map(np.shape, batch))) not in self._executables:
            options = compiler_options(saved.layout.accelerator, saved.spec.memory, "full")
            arguments, replicated = (self._model, batch), NamedSharding(mesh, jax.P())
            self._executables[shapes] = load_or_compile(
                Program(
                    "score", shapes, self._scorer.sums, arguments, replicated, (), mesh, options
                )
            )
        return jax.device_get(self._executables[shapes](self._model, batch))


def _padded(batch: Batch, rows: int) -> Batch:
    return jax.tree.map(lambda a: np.pad(a, [(0, rows - len(a))] + [(0, 0)] * (a.ndim - 1)), batch)
