"""Dropless dispatch and combine: takes every token to its experts and back."""

from dataclasses import replace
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
    on_host, hosts = experts.on_host, experts.group.without(experts.on_host)
    if not goes_by_host(hosts.size, on_host.size, top_k=expert_ids.shape[1]):
        return _all_to_all(method, expert_ids.size, experts, weights, tokens, expert_ids, gates)
    # To the ring, a host is one device, whose `compute` dispatches among the host's own.
    compute = partial(_all_to_all, method, expert_ids.size, replace(experts, group=on_host))
    by_host = ShardedExperts(compute, experts.num_local * on_host.size, hosts, experts.lockstep)
    return ring_dispatch(by_host, weights, tokens, expert_ids, gates)


def goes_by_host(hosts: int, devices_on_host: int, top_k: int) -> bool:
    """Tells whether a token is sent once to each host, and not once to each of its experts.

    That divides the traffic between hosts by top-k / hosts. Below 2, the second hop costs as much.
    """
    return devices_on_host > 1 and 1 < hosts <= top_k // 2


def _all_to_all(
    method: DispatchMethod,
    balanced_load: int,
    experts: ShardedExperts,
    weights: Any,
    tokens: jax.Array,
    expert_ids: jax.Array,
    gates: jax.Array,
) -> jax.Array:
    num_tokens, top_k = expert_ids.shape
    max_per_peer = num_tokens * min(top_k, experts.num_local)
    kind = PaddedAllToAll if method == "padded" else RaggedAllToAll
    on_rows = partial(all_to_all_dispatch, kind(experts, balanced_load, max_per_peer), weights)
    return in_expert_order(on_rows, tokens, expert_ids, gates)
