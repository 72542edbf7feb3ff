"""Dispatch in rounds of bounded size, as many as the routing turns out to need.

One buffer for the worst case, in which every token chooses the same device, would take about
10 GiB a sequence at Kimi K2's size.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from shoal_trainers.lm.parallel.collectives import Group

SLACK = 1.5  # a round has room for this much more than an even share

Round = Callable[[jax.Array, Any, Any], jax.Array]  # (its number, the plan, the operands)


@dataclass(frozen=True)
class Experts:
    # (matrices, tokens, their choices of the local experts, the gates) to each token's sum
    compute: Callable[[Any, jax.Array, jax.Array, jax.Array], jax.Array]
    local: int  # each of the holders has so many consecutive experts
    holders: Group
    lockstep: Group  # devices that must all go through the same collectives

    def room(self, even_share: float, worst_case: int) -> int:
        return min(math.ceil(SLACK * even_share), worst_case)

    def rounds(self, demand: jax.Array, room: int) -> jax.Array:
        return self.lockstep.max(-(-demand.max() // room))


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def sum_of_rounds(one_round: Round, count: jax.Array, plan: Any, operands: Any) -> jax.Array:
    """Each round gives an array like the first operand. `plan` has no gradient.

    A loop of unknown length cannot keep its intermediates, so the backward pass repeats it.
    """
    zeros = jnp.zeros_like(operands[0])
    return jax.lax.fori_loop(0, count, lambda n, y: y + one_round(n, plan, operands), zeros)


def _forward(one_round: Round, *arguments: Any) -> Any:
    return sum_of_rounds(one_round, *arguments), arguments


def _backward(one_round: Round, arguments: Any, cotangent: jax.Array) -> Any:
    count, plan, operands = arguments

    def add_round(number: jax.Array, total: Any) -> Any:
        _, pull_back = jax.vjp(partial(one_round, number, plan), operands)
        return jax.tree.map(jnp.add, total, *pull_back(cotangent))

    # The rows are the largest, and need no float32: hardly one of them is in two rounds.
    others = jax.tree.map(lambda array: jnp.zeros(array.shape, jnp.float32), operands[1:])
    zeros = jnp.zeros_like(operands[0]), *others
    total = jax.lax.fori_loop(0, count, add_round, zeros)
    return None, None, jax.tree.map(lambda t, array: t.astype(array.dtype), total, operands)


sum_of_rounds.defvjp(_forward, _backward)
