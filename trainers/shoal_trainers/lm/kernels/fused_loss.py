"""Fuses a loss with its gradient, so that its large intermediates need not be saved."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from shoal_trainers.lm.remat import checkpoint_name

# (operands, constants) -> (loss, gradient with respect to the operands)
LossAndGrad = Callable[[Any, Any], tuple[Any, Any]]


def fused_loss(loss_and_grad: LossAndGrad, operands: Any, constants: Any) -> Any:
    """Returns the loss, which is a scalar or has the operands' leading batch axis.

    It may be the first of a tuple, whose other entries have no gradient.
    """
    return _fused_loss(loss_and_grad, operands, jax.lax.stop_gradient(constants))


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _fused_loss(loss_and_grad: LossAndGrad, operands: Any, constants: Any) -> Any:
    return loss_and_grad(operands, constants)[0]  # XLA removes the unused gradient


def _forward(loss_and_grad: LossAndGrad, operands: Any, constants: Any) -> Any:
    loss, gradients = loss_and_grad(operands, constants)
    gradients = jax.tree.map(lambda g, operand: g.astype(operand.dtype), gradients, operands)
    return loss, checkpoint_name(gradients, "attention")


def _backward(_: LossAndGrad, gradients: Any, cotangents: Any) -> Any:
    cotangent = jax.tree.leaves(cotangents)[0]

    def scaled(g: jax.Array) -> jax.Array:
        return (g * jnp.expand_dims(cotangent, range(cotangent.ndim, g.ndim))).astype(g.dtype)

    return jax.tree.map(scaled, gradients), None


_fused_loss.defvjp(_forward, _backward)
