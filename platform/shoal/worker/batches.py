"""Global batches on the mesh. Each host reads only the examples of its own devices."""

import itertools
import time
from collections import deque
from collections.abc import Iterator

import jax
import numpy as np

from shoal.compilation.example_check import check_examples
from shoal.job.spec import Split, StageSpec
from shoal.trainer import Batch, ReadsAhead, Stage

_STEPS_READ_AHEAD = 4


class Batches:
    def __init__(self, stage: Stage, spec: StageSpec, abstract: Batch) -> None:
        self._stage, self._spec, self.abstract = stage, spec, abstract
        first = next(iter(abstract.values()))
        self._sharding, size = first.sharding, first.shape[0]
        held = self._sharding.addressable_devices_indices_map((size,)).values()
        self._held = {range(size)[index[0]] for index in held if index}
        self._read_ahead = stage.read_ahead if isinstance(stage, ReadsAhead) else None
        self.waited_s = 0.0  # for the examples of the latest batch

    def train(self, step: int) -> Batch:
        return self._assemble("train", self._indices(step))

    def windows(self, first: int) -> Iterator[tuple[Batch, ...]]:
        """Yields, for each step from `first` on, its batch and those of its lookahead."""
        window = deque[Batch](maxlen=1 + self._stage.lookahead)
        for step in range(first, first + _STEPS_READ_AHEAD):
            self._fetch("train", self._indices(step))
        for step in itertools.count(first):
            window.append(self.train(step))
            self._fetch("train", self._indices(step + _STEPS_READ_AHEAD))
            if len(window) == window.maxlen:
                yield tuple(window)

    def eval(self, number: int) -> Batch:
        size = self._spec.data.batch_size
        return self._assemble("eval", range(number * size, (number + 1) * size))

    def _indices(self, step: int) -> range:
        return range(0) if step > self._spec.last_step else self._spec.example_indices(step)

    def _fetch(self, split: Split, indices: range) -> None:
        if self._read_ahead:
            for held in self._held:
                self._read_ahead(split, np.array(indices[held.start : held.stop], np.int64))

    def _assemble(self, split: Split, indices: range) -> Batch:
        shards, began = {}, time.perf_counter()
        self._fetch(split, indices)  # any that are not under way yet, all at once
        for held in self._held:
            mine = np.array(indices[held.start : held.stop], np.int64)
            examples = self._stage.examples(split, mine) if len(mine) else {}
            check_examples(examples, self.abstract)
            shard = shards[held.start] = {
                name: np.zeros((len(held), *array.shape[1:]), array.dtype)
                for name, array in self.abstract.items()
            }
            for name, values in examples.items():
                shard[name][: len(values)] = values
        self.waited_s = time.perf_counter() - began

        def array(name: str) -> jax.Array:
            return jax.make_array_from_callback(
                self.abstract[name].shape,
                self._sharding,
                lambda index: shards[index[0].start or 0 if index else 0][name],
            )

        return {name: array(name) for name in self.abstract}
