"""Sends each row to the device that has its expert, and its output back.

All devices know the whole demand, [sender, receiver], so each works out every round's transfers.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from shoal_trainers.lm.parallel.expert.rounds import Experts, sum_of_rounds


class Transfer(NamedTuple):
    """Runs of rows, each [sender, receiver]."""

    sources: jax.Array
    targets: jax.Array
    sizes: jax.Array

    @property
    def back(self) -> "Transfer":
        return Transfer(self.targets.T, self.sources.T, self.sizes.T)


class Ragged:
    """Only real rows travel. In a round each receiver fills its buffer, from whoever is next."""

    def __init__(self, experts: Experts, rows: int, worst_case: int) -> None:
        self.experts, self.group = experts, experts.holders
        self.buffer = experts.room(rows, self.group.size * worst_case)

    def rounds(self, demand: jax.Array) -> jax.Array:
        return self.experts.rounds(demand.sum(0), self.buffer)

    def sent_after(self, rounds: jax.Array, demand: jax.Array) -> jax.Array:
        return jnp.clip(rounds * self.buffer - _starts(demand, 0), 0, demand)

    def move(self, rows: jax.Array, into: jax.Array, transfer: Transfer) -> jax.Array:
        (sources, targets, sizes), me = transfer, self.group.index
        return jax.lax.ragged_all_to_all(
            rows, into, sources[me], sizes[me], targets[me], sizes[:, me], axis_name=self.group.axes
        )


class Padded:
    """For the CPU, which has no ragged all-to-all: every pair of devices has a lane of one size."""

    def __init__(self, experts: Experts, rows: int, worst_case: int) -> None:
        self.experts, self.group = experts, experts.holders
        self.lane = experts.room(rows / self.group.size, worst_case)
        self.buffer = self.lane * self.group.size

    def rounds(self, demand: jax.Array) -> jax.Array:
        return self.experts.rounds(demand, self.lane)

    def sent_after(self, rounds: jax.Array, demand: jax.Array) -> jax.Array:
        return jnp.minimum(rounds * self.lane, demand)

    def move(self, rows: jax.Array, into: jax.Array, transfer: Transfer) -> jax.Array:
        me, seats = self.group.index, jnp.arange(self.lane)
        lanes = jnp.take(rows, transfer.sources[me][:, None] + seats, axis=0, mode="clip")
        taken = seats < transfer.sizes[:, me, None]
        targets = jnp.where(taken, transfer.targets[:, me, None] + seats, len(into))
        return into.at[targets].add(self.group.exchange(lanes, 0, 0), mode="drop")


def by_all_to_all(
    transport: Ragged | Padded, matrices: Any, rows: jax.Array, gates: jax.Array, expert: jax.Array
) -> jax.Array:
    """For rows that are sorted by expert."""
    group, local = transport.group, transport.experts.local
    demand = group.gather(jnp.bincount(expert // local, length=group.size)[None], 0)
    # Counted from the end, so that the zeros of a buffer's empty rows mean no expert.
    plan = demand, local - expert % local
    rounds = transport.rounds(demand)
    return sum_of_rounds(partial(_round, transport), rounds, plan, (rows, gates, matrices))


def _round(transport: Ragged | Padded, number: jax.Array, plan: Any, operands: Any) -> jax.Array:
    (demand, from_end), (rows, gates, matrices), experts = plan, operands, transport.experts
    sent = transport.sent_after(number, demand)
    sizes = transport.sent_after(number + 1, demand) - sent
    transfer = Transfer(_starts(demand, 1) + sent, _starts(sizes, 0), sizes)

    def received(array: jax.Array) -> jax.Array:
        empty = jnp.zeros((transport.buffer, *array.shape[1:]), array.dtype)
        return transport.move(array, empty, transfer)

    choices = experts.local - received(from_end)
    outputs = experts.compute(matrices, received(rows), choices[:, None], received(gates)[:, None])
    return transport.move(outputs, jnp.zeros_like(rows), transfer.back)


def _starts(sizes: jax.Array, axis: int) -> jax.Array:
    return jnp.cumsum(sizes, axis) - sizes
