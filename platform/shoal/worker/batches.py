"""Global batches on the mesh. Each host reads only the examples of its own devices."""

import itertools
from collections import deque
from collections.abc import Iterator

import jax
import numpy as np

from shoal.job.spec import Split, StageSpec
from shoal.trainer import Batch, Stage


class Batches:
    def __init__(self, stage: Stage, spec: StageSpec, abstract: Batch) -> None:
        self._stage, self._spec, self.abstract = stage, spec, abstract
        first = next(iter(abstract.values()))
        self._sharding, size = first.sharding, first.shape[0]
        held = self._sharding.addressable_devices_indices_map((size,)).values()
        self._held = {range(size)[index[0]] for index in held if index}

    def train(self, step: int) -> Batch:
        past_the_end = step > self._spec.last_step
        return self._assemble(
            "train", range(0) if past_the_end else self._spec.example_indices(step)
        )

    def windows(self, first: int) -> Iterator[tuple[Batch, ...]]:
        """Yields, for each step from `first` on, its batch and those of its lookahead."""
        window = deque[Batch](maxlen=1 + self._stage.lookahead)
        for step in itertools.count(first):
            window.append(self.train(step))
            if len(window) == window.maxlen:
                yield tuple(window)

    def eval(self, number: int) -> Batch:
        size = self._spec.data.batch_size
        return self._assemble("eval", range(number * size, (number + 1) * size))

    def _assemble(self, split: Split, indices: range) -> Batch:
        shards = {}
        for held in self._held:
            mine = np.array(indices[held.start : held.stop], np.int64)
            examples = self._stage.examples(split, mine) if len(mine) else {}
            shard = shards[held.start] = {
                name: np.zeros((len(held), *array.shape[1:]), array.dtype)
                for name, array in self.abstract.items()
            }
            for name, values in examples.items():
                shard[name][: len(values)] = values

        def array(name: str) -> jax.Array:
            return jax.make_array_from_callback(
                self.abstract[name].shape,
                self._sharding,
                lambda index: shards[index[0].start or 0 if index else 0][name],
            )

        return {name: array(name) for name in self.abstract}
