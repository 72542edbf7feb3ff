"""The private API of JAX that the compilation cache needs."""

from typing import Any

from jax.stages import Lowered


def hoisted_constants(lowered: Lowered) -> list[Any]:
    """Returns the closed-over arrays that the executable holds, but that its HLO does not show."""
    return lowered._lowering.const_args
