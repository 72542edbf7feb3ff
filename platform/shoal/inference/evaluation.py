"""The loss of a saved model over all of each data set."""

import itertools
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
from jax.sharding import NamedSharding

from shoal.data.examples import all_batches
from shoal.errors import JobError
from shoal.inference.protocol import Scorer, Scores
from shoal.inference.request import Keys, as_job, command_terms, in_command_terms
from shoal.inference.saved_model import SavedModel, on_this_machine
from shoal.job.data import Data
from shoal.job.overrides import merged
from shoal.parallel.layout import Layout
from shoal.pretrained.pins import Pins
from shoal.trainer import Batch, build_trainer

_USUAL_SEQ_LEN = 2048  # for a model that no run gave a length
_TOKENS_PER_DEVICE = {"cpu": 2048, "gpu": 16384, "tpu": 16384}  # in a batch


def evaluate(keys: Keys, sets: Mapping[str, Any]) -> dict[str, Any]:
    """`sets` maps names to values of `data.train`. All are checked before any weight is read."""
    with in_command_terms(), Pins():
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
        scorer, batches = trainer.scorer(saved.spec, saved.layout), {}
        for name, given in sets.items():
            data = as_job(merged(keys, {"data": {"train": given}})).data
            batches[name] = _batches(name, trainer, data, scorer, saved.layout)
        model, sums = saved.load(), saved.jit("score", scorer.sums)

    def score(batch: Batch) -> Any:
        by_example = NamedSharding(saved.mesh, jax.P(saved.layout.batch_axes))
        return jax.device_get(sums(model, jax.device_put(batch, by_example)))

    return {"sets": [_means(name, score, each) for name, each in batches.items()]}


def _batches(
    name: str, trainer: Scores, data: Data, scorer: Scorer, layout: Layout
) -> Iterator[Batch]:
    """Prepares the set at once. One that is a single batch loses its padding, to be quick."""
    source = trainer.source(data, "train")
    batches = all_batches(source, data.seq_len, layout.rows, _notify, f"Scoring {name}")
    if len(first := [*itertools.islice(batches, 2)]) == 1:
        first = [scorer.trimmed(first[0])]
    return itertools.chain(first, batches)


def _means(name: str, score: Callable[[Batch], Any], batches: Iterator[Batch]) -> dict[str, Any]:
    totals = defaultdict[str, float](float)
    for sums in map(score, batches):
        for key, value in sums.items():
            totals[key] += float(value)
    if not (tokens := round(totals.pop("tokens", 0))):
        raise JobError(f"DATA = {name!r} has no token to score; name other files")
    return {"name": name, "tokens": tokens} | {key: total / tokens for key, total in totals.items()}


def _notify(notice: str) -> None:
    warnings.warn(command_terms(notice), stacklevel=2)
