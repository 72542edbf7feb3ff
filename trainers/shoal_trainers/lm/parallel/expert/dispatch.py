"""Dropless dispatch and combine: takes every token to its experts and back."""

from functools import partial
from typing import Any

import jax

from shoal_trainers.lm.kernels.gmm.permute import in_expert_order
from shoal_trainers.lm.kernels.select import DispatchMethod
from shoal_trainers.lm.parallel.expert.all_to_all import (
    PaddedAllToAll,
    RaggedAllToAll,
    all_to_all_dispatch,
)
from shoal_trainers.lm.parallel.expert.ring import ring_dispatch
from shoal_trainers.lm.parallel.expert.rounds import ShardedExperts


def dispatch_and_combine(
    method: DispatchMethod,
    experts: ShardedExperts,
    weights: Any,
    tokens: jax.Array,  # [token, hidden]
    expert_ids: jax.Array,  # [token, top-k]
    gates: jax.Array,  # [token, top-k]
) -> jax.Array:
    """Returns each token's gated sum over its experts. An id past the last expert adds 0."""
    if experts.group.size == 1:
        return experts.compute(weights, tokens, expert_ids, gates)
    if method == "ring":
        return ring_dispatch(experts, weights, tokens, expert_ids, gates)
    num_tokens, top_k = expert_ids.shape
    max_per_peer = num_tokens * min(top_k, experts.num_local)
    kind = PaddedAllToAll if method == "padded" else RaggedAllToAll
    on_rows = partial(all_to_all_dispatch, kind(experts, expert_ids.size, max_per_peer), weights)
    return in_expert_order(on_rows, tokens, expert_ids, gates)
