"""Shares a kernel's trace between its calls, to shorten start-up.

A `custom_vjp` traces a kernel twice for one step, and evaluation and later stages trace it again.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax


def cached_trace(*static_argnames: str) -> Callable[[Callable[..., Any]], Any]:
    """Caches a function's jaxpr by its argument types. Inlining leaves the program as it was."""
    return partial(jax.jit, static_argnames=static_argnames, inline=True)
