"""The ring of experts: all-gather the tokens, run the local experts, reduce-scatter the outputs.

Tokens are gathered one chunk at a time. A chunk takes several rounds if it overloads one device.
"""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from shoal_trainers.lm.parallel.expert.rounds import ShardedExperts, capacity_for, sum_of_rounds


def ring_dispatch(
    experts: ShardedExperts,
    weights: Any,
    tokens: jax.Array,
    expert_ids: jax.Array,
    gates: jax.Array,
) -> jax.Array:
    """Returns each token's gated sum over its experts."""
    (num_tokens, top_k), group, num_local = expert_ids.shape, experts.group, experts.num_local
    # A gathered chunk then has about top-k times this device's tokens, as an all-to-all's buffer.
    chunks = min(num_tokens, math.ceil(group.size / top_k))
    size = math.ceil(num_tokens / chunks)

    def chunked(array: jax.Array, fill: int = 0) -> jax.Array:
        padded = jnp.pad(array, [(0, chunks * size - num_tokens), (0, 0)], constant_values=fill)
        return padded.reshape(chunks, size, -1)

    all_ids = group.all_gather(chunked(expert_ids, -1), 1).reshape(chunks, -1)
    local_ids = all_ids - group.rank * num_local
    local_ids = jnp.where((local_ids >= 0) & (local_ids < num_local), local_ids, num_local)
    capacity = capacity_for(size * top_k, group.size * size * min(top_k, num_local))
    rounds = chunks * experts.num_rounds(jnp.sum(local_ids < num_local, 1), capacity)
    plan, operands = (local_ids, jnp.argsort(local_ids)), (chunked(tokens), chunked(gates), weights)
    outputs = sum_of_rounds(partial(_round, experts, capacity), rounds, plan, operands)
    return outputs.reshape(chunks * size, -1)[:num_tokens]


def _round(
    experts: ShardedExperts, capacity: int, number: jax.Array, plan: Any, operands: Any
) -> jax.Array:
    (local_ids, order), (tokens, gates, weights), group = plan, operands, experts.group
    round_of_chunk, chunk = jnp.divmod(number, len(tokens))
    slots = round_of_chunk * capacity + jnp.arange(capacity)
    pairs = jnp.take(order[chunk], slots, mode="clip")  # into the flattened [token, top-k] arrays
    row_ids = jnp.where(slots < order.shape[1], local_ids[chunk][pairs], experts.num_local)
    token = pairs // gates.shape[-1]

    all_tokens, all_gates = group.all_gather((tokens[chunk], gates[chunk]), 0)
    rows, row_gates = all_tokens[token], all_gates.ravel()[pairs]
    outputs = experts.compute(weights, rows, row_ids[:, None], row_gates[:, None])
    sums = jnp.zeros(all_tokens.shape, jnp.float32).at[token].add(outputs.astype(jnp.float32))
    return jnp.zeros_like(tokens).at[chunk].set(group.reduce_scatter(sums.astype(tokens.dtype), 0))
