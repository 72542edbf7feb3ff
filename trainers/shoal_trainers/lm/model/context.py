"""The inputs that all layers of a forward pass share, and the auxiliary outputs they return."""

from dataclasses import dataclass, field, replace
from typing import Any

import jax

from shoal_trainers.lm.kernels.mask import KeyRange
from shoal_trainers.lm.kernels.select import Kernels
from shoal_trainers.lm.kernels.sparse.topk import TopK
from shoal_trainers.lm.model.rope import Rotary
from shoal_trainers.lm.parallel.collectives import Group
from shoal_trainers.lm.parallel.groups import MeshGroups

Aux = dict[str, Any]  # aux outputs (losses and statistics) by name, with the batch axis first
_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Context:
    """The arrays cover this device's sequences at their full length, [batch, token, ...].

    Their tokens are in zigzag order. Keys are counted, and attended to, in the natural order.
    """

    token_mask: jax.Array  # false for padding
    key_range: KeyRange
    rotary: Rotary
    indexer_rotary: Rotary | None
    groups: MeshGroups = field(metadata=_STATIC)
    kernels: Kernels = field(metadata=_STATIC)
    sparse: bool = field(metadata=_STATIC)  # attend to the indexer's top-k keys only
    outputs: frozenset[str] = field(metadata=_STATIC)  # the names of the outputs to compute
    shared_topk: TopK | None = None  # for layers without an indexer; its queries are sharded
    qk_clip: float | None = field(default=None, metadata=_STATIC)  # QK-clip's threshold

    def local_shard(self, group: Group) -> "Context":
        """Returns the context of this device's tokens, where `group` shards the sequences."""
        return group.local_shard(replace(self, shared_topk=None), 1)
