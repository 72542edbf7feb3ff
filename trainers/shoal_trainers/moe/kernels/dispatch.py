"""Takes tokens to their experts and back, dropping none."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

Experts = Callable[[jax.Array, jax.Array], jax.Array]  # (rows sorted by expert, rows per expert)


def through_experts(
    tokens: jax.Array, choices: jax.Array, experts: Experts, local: int, axis: str
) -> jax.Array:
    """Each choice's output, [token, choice, width]. The choice of a non-existent expert gives 0.

    The devices along `axis` hold `local` consecutive experts each.
    """
    per_token = choices.shape[1]
    rows, expert = jnp.repeat(tokens, per_token, axis=0), choices.ravel()
    if jax.lax.axis_size(axis) == 1:
        outputs = _apply(experts, rows, expert, local)
    else:
        capacity = len(tokens) * min(per_token, local)  # enough if all choose the same device
        outputs = _apply_remotely(experts, rows, expert, local, axis, capacity)
    return outputs.reshape(*choices.shape, -1)


def _apply(experts: Experts, rows: jax.Array, expert: jax.Array, local: int) -> jax.Array:
    order = jnp.argsort(expert)
    place = _inverse(order, len(order))
    sizes = jnp.bincount(expert, length=local)
    return _move(experts(_move(rows, order, place), sizes), place, order)


def _apply_remotely(
    experts: Experts, rows: jax.Array, expert: jax.Array, local: int, axis: str, capacity: int
) -> jax.Array:
    devices = jax.lax.axis_size(axis)
    device = expert // local
    bound_for = jax.nn.one_hot(device, devices, dtype=jnp.int32)
    queued_before = jnp.sum(bound_for * (jnp.cumsum(bound_for, 0) - 1), 1)
    slot = device * capacity + queued_before
    occupant = _inverse(slot, devices * capacity)

    def exchange(buffer: jax.Array) -> jax.Array:
        return jax.lax.all_to_all(buffer, axis, 0, 0, tiled=True)

    arrived = exchange(_move(rows, occupant, slot))
    wanted = exchange(jnp.take(expert % local, occupant, mode="fill", fill_value=local))
    return _move(exchange(_apply(experts, arrived, wanted, local)), slot, occupant)


def _inverse(destinations: jax.Array, length: int) -> jax.Array:
    """The source of each destination; out of range where there is none."""
    sources = jnp.arange(len(destinations))
    return jnp.full(length, len(destinations)).at[destinations].set(sources, mode="drop")


@jax.custom_vjp
def _move(rows: jax.Array, sources: jax.Array, destinations: jax.Array) -> jax.Array:
    """A one-to-one gather. Its gradient is the inverse gather, where autodiff would scatter."""
    return jnp.take(rows, sources, axis=0, mode="fill", fill_value=0)


def _move_forward(rows: jax.Array, sources: jax.Array, destinations: jax.Array) -> Any:
    return _move(rows, sources, destinations), (sources, destinations)


def _move_backward(saved: Any, cotangent: jax.Array) -> Any:
    sources, destinations = saved
    return _move(cotangent, destinations, sources), None, None


_move.defvjp(_move_forward, _move_backward)
