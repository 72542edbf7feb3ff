"""The ring of experts: gather all devices' tokens, compute the local experts, reduce-scatter.

Tokens are gathered a chunk at a time. A chunk takes several rounds if too many want one device.
"""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from shoal_trainers.lm.parallel.expert.rounds import Experts, sum_of_rounds


def by_ring(
    experts: Experts, matrices: Any, tokens: jax.Array, choices: jax.Array, gates: jax.Array
) -> jax.Array:
    (count, per_token), group, local = choices.shape, experts.holders, experts.local
    # A gathered chunk is about as large as this device's tokens, once for each of their choices.
    chunks = min(count, math.ceil(group.size / per_token))
    size = math.ceil(count / chunks)

    def chunked(array: jax.Array, filler: int = 0) -> jax.Array:
        padded = jnp.pad(array, [(0, chunks * size - count), (0, 0)], constant_values=filler)
        return padded.reshape(chunks, size, -1)

    expert = group.gather(chunked(choices, -1), 1).reshape(chunks, -1) - group.index * local
    expert = jnp.where((expert >= 0) & (expert < local), expert, local)
    room = experts.room(size * per_token, group.size * size * min(per_token, local))
    rounds = chunks * experts.rounds(jnp.sum(expert < local, 1), room)
    plan, operands = (expert, jnp.argsort(expert)), (chunked(tokens), chunked(gates), matrices)
    outputs = sum_of_rounds(partial(_round, experts, room), rounds, plan, operands)
    return outputs.reshape(chunks * size, -1)[:count]


def _round(experts: Experts, room: int, number: jax.Array, plan: Any, operands: Any) -> jax.Array:
    (expert, order), (tokens, gates, matrices), group = plan, operands, experts.holders
    window, chunk = jnp.divmod(number, len(tokens))
    seats = window * room + jnp.arange(room)
    picks = jnp.take(order[chunk], seats, mode="clip")
    wanted = jnp.where(seats < order.shape[1], expert[chunk][picks], experts.local)
    token = picks // gates.shape[-1]

    all_tokens, all_gates = group.gather((tokens[chunk], gates[chunk]), 0)
    rows, row_gates = all_tokens[token], all_gates.ravel()[picks]
    outputs = experts.compute(matrices, rows, wanted[:, None], row_gates[:, None])
    sums = jnp.zeros(all_tokens.shape, jnp.float32).at[token].add(outputs.astype(jnp.float32))
    return jnp.zeros_like(tokens).at[chunk].set(group.sum_scatter(sums.astype(tokens.dtype), 0))
