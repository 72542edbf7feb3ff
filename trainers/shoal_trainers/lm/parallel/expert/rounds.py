"""Dispatch runs in rounds of fixed capacity, and adds rounds until no token is left.

A single buffer for the worst case, in which every token goes to the same device, would take about
10 GiB a sequence at Kimi K2's size.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from shoal_trainers.lm.parallel.collectives import Group

CAPACITY_FACTOR = 1.5  # a round's capacity, relative to the load under balanced routing

Round = Callable[[jax.Array, Any, Any], jax.Array]  # (round number, plan, operands)


@dataclass(frozen=True)
class ShardedExperts:
    """A layer's experts, spread over the expert-parallel (EP) group."""

    # (weights, tokens, local expert ids, gates) -> each token's gated sum
    compute: Callable[[Any, jax.Array, jax.Array, jax.Array], jax.Array]
    num_local: int  # each device holds this many consecutive experts
    group: Group
    lockstep: Group  # devices that must all run the same number of collectives
    on_host: Group = field(default_factory=Group)  # the part of `group` that NVLink joins

    def num_rounds(self, counts: jax.Array, capacity: int) -> jax.Array:
        return self.lockstep.pmax(-(-counts.max() // capacity))


def capacity_for(balanced_load: float, worst_case: int) -> int:
    return min(math.ceil(CAPACITY_FACTOR * balanced_load), worst_case)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def sum_of_rounds(one_round: Round, rounds: jax.Array, plan: Any, operands: Any) -> jax.Array:
    """Adds up the rounds' outputs, each shaped like the first operand. `plan` has no gradient.

    A loop with a dynamic trip count cannot save residuals, so the backward pass recomputes them.
    """
    zeros = jnp.zeros_like(operands[0])
    return jax.lax.fori_loop(0, rounds, lambda n, y: y + one_round(n, plan, operands), zeros)


def _forward(one_round: Round, *arguments: Any) -> Any:
    return sum_of_rounds(one_round, *arguments), arguments


def _backward(one_round: Round, arguments: Any, cotangent: jax.Array) -> Any:
    rounds, plan, operands = arguments

    def add_round(number: jax.Array, total: Any) -> Any:
        _, vjp = jax.vjp(partial(one_round, number, plan), operands)
        return jax.tree.map(jnp.add, total, *vjp(cotangent))

    # The tokens' gradient is the largest, and needs no float32, since few tokens span two rounds.
    others = jax.tree.map(lambda array: jnp.zeros(array.shape, jnp.float32), operands[1:])
    zeros = jnp.zeros_like(operands[0]), *others
    total = jax.lax.fori_loop(0, rounds, add_round, zeros)
    return None, None, jax.tree.map(lambda t, array: t.astype(array.dtype), total, operands)


sum_of_rounds.defvjp(_forward, _backward)
