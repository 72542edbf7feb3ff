"""The device group behind each kind of parallelism."""

from dataclasses import dataclass
from typing import TypeVar

from shoal.parallel.layout import Axes, Layout
from shoal_trainers.lm.parallel.collectives import Group
from shoal_trainers.lm.parallel.zigzag import from_zigzag

_Tree = TypeVar("_Tree")


@dataclass(frozen=True)
class MeshGroups:
    """Between layers each device holds distinct tokens: one `sequence` shard of its sequences."""

    context: Group
    tensor_transpose: Group
    tensor: Group
    pipeline: Group
    expert: Group
    expert_on_host: Group  # only on GPUs, whose links within a host are the faster ones
    slice: Group

    @classmethod
    def of(cls, layout: Layout) -> "MeshGroups":
        def group(axes: Axes) -> Group:
            return Group(tuple(axis for axis in axes if layout.sizes[axis] > 1))

        on_host = layout.host_axes if layout.accelerator == "gpu" else ()
        return cls(
            context=group(layout.factors["context"]),
            tensor_transpose=group(layout.factors["tensor_transpose"]),
            tensor=group(layout.factors["tensor"]),
            pipeline=group(layout.factors["pipeline"]),
            expert=group(layout.factors["experts"]),
            expert_on_host=group(tuple(a for a in layout.factors["experts"] if a in on_host)),
            slice=group(layout.slice_axes),
        )

    @property
    def sequence(self) -> Group:
        """These devices shard a sequence between layers (sequence parallelism)."""
        return self.query * self.tensor

    @property
    def query(self) -> Group:
        """These devices shard the queries in attention, where `tensor` shards the heads."""
        return self.context * self.tensor_transpose

    def whole_sequences(self, shards: _Tree) -> _Tree:
        """All-gathers arrays of [batch, token, ...], and puts their tokens back in order."""
        return from_zigzag(self.sequence.all_gather(shards, 1), self.query.size)
