"""Dispatches each row to its expert's device by all-to-all, and sends the output back.

Every device knows all row counts, [sender, receiver], so each can plan every round's transfers.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from shoal_trainers.lm.parallel.expert.rounds import ShardedExperts, capacity_for, sum_of_rounds


class Transfer(NamedTuple):
    """The contiguous rows that move in one round. Each array is [sender, receiver]."""

    input_offsets: jax.Array
    output_offsets: jax.Array
    sizes: jax.Array

    def reversed(self) -> "Transfer":
        return Transfer(self.output_offsets.T, self.input_offsets.T, self.sizes.T)


class RaggedAllToAll:
    """Sends no padding. In each round a receiver fills its buffer from the senders in order."""

    def __init__(self, experts: ShardedExperts, rows: int, max_per_peer: int) -> None:
        self.experts, self.group = experts, experts.group
        self.capacity = capacity_for(rows, self.group.size * max_per_peer)

    def num_rounds(self, counts: jax.Array) -> jax.Array:
        return self.experts.num_rounds(counts.sum(0), self.capacity)

    def sent_after(self, rounds: jax.Array, counts: jax.Array) -> jax.Array:
        return jnp.clip(rounds * self.capacity - _offsets(counts, 0), 0, counts)

    def send(self, rows: jax.Array, output: jax.Array, transfer: Transfer) -> jax.Array:
        (input_offsets, output_offsets, sizes), rank = transfer, self.group.rank
        layout = input_offsets[rank], sizes[rank], output_offsets[rank], sizes[:, rank]
        return jax.lax.ragged_all_to_all(rows, output, *layout, axis_name=self.group.axes)


class PaddedAllToAll:
    """Pads each pair of devices to the same capacity, since the CPU has no ragged all-to-all."""

    def __init__(self, experts: ShardedExperts, rows: int, max_per_peer: int) -> None:
        self.experts, self.group = experts, experts.group
        self.peer_capacity = capacity_for(rows / self.group.size, max_per_peer)
        self.capacity = self.peer_capacity * self.group.size

    def num_rounds(self, counts: jax.Array) -> jax.Array:
        return self.experts.num_rounds(counts, self.peer_capacity)

    def sent_after(self, rounds: jax.Array, counts: jax.Array) -> jax.Array:
        return jnp.minimum(rounds * self.peer_capacity, counts)

    def send(self, rows: jax.Array, output: jax.Array, transfer: Transfer) -> jax.Array:
        rank, slots = self.group.rank, jnp.arange(self.peer_capacity)
        padded = jnp.take(rows, transfer.input_offsets[rank][:, None] + slots, axis=0, mode="clip")
        filled = slots < transfer.sizes[:, rank, None]
        targets = jnp.where(filled, transfer.output_offsets[:, rank, None] + slots, len(output))
        return output.at[targets].add(self.group.all_to_all(padded, 0, 0), mode="drop")


Transport = RaggedAllToAll | PaddedAllToAll


def all_to_all_dispatch(
    transport: Transport, weights: Any, rows: jax.Array, gates: jax.Array, expert_ids: jax.Array
) -> jax.Array:
    """Returns each row's gated expert output. The rows must be sorted by expert."""
    group, num_local = transport.group, transport.experts.num_local
    counts = group.all_gather(jnp.bincount(expert_ids // num_local, length=group.size)[None], 0)
    # Local ids are counted from the end, so that the zeros of an empty slot mean no expert.
    plan = counts, num_local - expert_ids % num_local
    rounds = transport.num_rounds(counts)
    return sum_of_rounds(partial(_round, transport), rounds, plan, (rows, gates, weights))


def _round(transport: Transport, number: jax.Array, plan: Any, operands: Any) -> jax.Array:
    (counts, ids_from_end), (rows, gates, weights), experts = plan, operands, transport.experts
    sent = transport.sent_after(number, counts)
    sizes = transport.sent_after(number + 1, counts) - sent
    transfer = Transfer(_offsets(counts, 1) + sent, _offsets(sizes, 0), sizes)

    def received(array: jax.Array) -> jax.Array:
        buffer = jnp.zeros((transport.capacity, *array.shape[1:]), array.dtype)
        return transport.send(array, buffer, transfer)

    local_ids = experts.num_local - received(ids_from_end)
    outputs = experts.compute(weights, received(rows), local_ids[:, None], received(gates)[:, None])
    return transport.send(outputs, jnp.zeros_like(rows), transfer.reversed())


def _offsets(sizes: jax.Array, axis: int) -> jax.Array:
    return jnp.cumsum(sizes, axis) - sizes
