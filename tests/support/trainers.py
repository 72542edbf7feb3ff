"""Trainers for tests of the platform."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np

from shoal.data.examples import TokenExamples
from shoal.data.ingest.conventions import Vocabulary
from shoal.data.sources import token_source
from support.gates import gated
from support.regression import Regression


class Toy(Regression):
    def stage(self, spec, layout):
        return gated(super().stage(spec, layout), spec)


class Peeking(Regression):
    """Trains nothing: shows what the platform passes to a stage that looks ahead and drains."""

    def init(self, key):
        return {"drained": jnp.zeros(())}

    def partition(self, path, shape):
        return jax.P()

    def stage(self, spec, layout):
        return PeekingStage()


class PeekingStage:
    lookahead, trainable_parameters = 1, 0

    def examples(self, split, indices):
        return {"number": indices + 1}

    def begin(self, model, previous, first):
        return {"pending": jnp.zeros(())}

    def step(self, model, carry, batches, key):
        now, later = (batch["number"].max() for batch in batches)
        metrics = {"loss": 0.0, "now": now, "later": later, "drained": model["drained"] + 0}
        return model, {"pending": carry["pending"] + 1}, metrics

    def finish(self, model, carry):
        return {"drained": model["drained"] + carry["pending"]}


class Digesting(Peeking):
    """Trains nothing: its loss is a digest of the step's global batch of packed text."""

    def source(self, data, split):
        return token_source(data, split, Vocabulary(257))

    def stage(self, spec, layout):
        return gated(DigestingStage(spec), spec)


class DigestingStage(PeekingStage):
    lookahead = 0

    def __init__(self, spec):
        self._examples = functools.cache(lambda: TokenExamples(spec, "train"))

    def examples(self, split, indices):
        return self._examples()(indices)

    def step(self, model, carry, batches, key):
        return model, carry, {"loss": digest(batches[0])}


class Summing(Digesting):
    """Its weights, and its loss, are the sum of the digests so far."""

    def init(self, key):
        return {"weight": jnp.zeros((self.width, self.width))}

    def stage(self, spec, layout):
        return gated(SummingStage(spec), spec)


class SummingStage(DigestingStage):
    def step(self, model, carry, batches, key):
        weight = model["weight"] + digest(batches[0]) % 100
        return {"weight": weight}, carry, {"loss": weight.max()}


class Echoing(Digesting):
    """Trains nothing: its metrics are the step's first sequence, position by position."""

    def stage(self, spec, layout):
        return EchoingStage(spec)


class EchoingStage(DigestingStage):
    def step(self, model, carry, batches, key):
        metrics = {
            f"{name}/{position}": value
            for name, array in batches[0].items()
            for position, value in enumerate(jax.sharding.reshard(array, jax.P())[0])
        }
        return model, carry, metrics | {"loss": 0.0}


def digest(batch):
    """Changes with any value and its position, and not with empty sequences at the end."""
    values = (
        batch["inputs"] + 257 * batch["segment_ids"] + 1031 * batch["positions"] + batch["targets"]
    )
    positions = np.arange(1, values.size + 1, dtype=np.int32).reshape(values.shape)
    return (values * positions).sum()


class Forgetful(Regression):
    """Draws its examples from a stream, which a resumed run begins anew."""

    def stage(self, spec, layout):
        stage, stream = super().stage(spec, layout), itertools.count()
        examples = stage.examples
        stage.examples = lambda split, indices: examples(split, [next(stream) for _ in indices])
        return stage
