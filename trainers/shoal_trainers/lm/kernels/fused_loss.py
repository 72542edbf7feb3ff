"""Losses whose gradient is computed with their value, while the large intermediates are at hand."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from shoal_trainers.lm.remat import kept

# (operands, constants) to (loss, its gradient for the operands)
WithGradient = Callable[[Any, Any], tuple[jax.Array, Any]]


def eagerly(with_gradient: WithGradient, operands: Any, constants: Any) -> jax.Array:
    """The loss is a scalar, or has one entry for each row of every operand."""
    return _eagerly(with_gradient, operands, jax.lax.stop_gradient(constants))


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _eagerly(with_gradient: WithGradient, operands: Any, constants: Any) -> jax.Array:
    return with_gradient(operands, constants)[0]  # the compiler drops the rest


def _forward(with_gradient: WithGradient, operands: Any, constants: Any) -> Any:
    loss, gradients = with_gradient(operands, constants)
    gradients = jax.tree.map(lambda g, operand: g.astype(operand.dtype), gradients, operands)
    return loss, kept("attention", gradients)


def _backward(_: WithGradient, gradients: Any, cotangent: jax.Array) -> Any:
    def scaled(g: jax.Array) -> jax.Array:
        return (g * jnp.expand_dims(cotangent, range(cotangent.ndim, g.ndim))).astype(g.dtype)

    return jax.tree.map(scaled, gradients), None


_eagerly.defvjp(_forward, _backward)
