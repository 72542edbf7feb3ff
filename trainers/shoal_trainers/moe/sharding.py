"""Where each array lives. Activations are split by batch row over every axis of the mesh."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax

P = jax.P
_Function = TypeVar("_Function", bound=Callable[..., Any])

EXPERT = "expert"
_FSDP = ("fsdp", EXPERT)  # weights that are not an expert's use the expert axis for FSDP too

# The first rule whose text is in the path applies, to the array's last dimensions.
# Matrices are [out, in], as in Hugging Face's files, and are split along the model's width.
_RULES: dict[str, tuple[Any, ...]] = {
    ".experts.down_proj.": (EXPERT, "fsdp", None),
    ".experts.": (EXPERT, None, "fsdp"),
    "norm.": (),
    "bias": (),
    "down_proj.": (_FSDP, None),
    "o_proj.": (_FSDP, None),
    "": (None, _FSDP),
}


def partition(path: str, shape: tuple[int, ...]) -> jax.sharding.PartitionSpec:
    rule = next(axes for text, axes in _RULES.items() if text in path)
    return P(*[None] * (len(shape) - len(rule)), *rule)


def by_row() -> jax.sharding.PartitionSpec:
    return P(jax.sharding.get_abstract_mesh().axis_names)


def gathered(weight: jax.Array) -> jax.Array:
    """FSDP's gather before use. Its gradient is the reduction."""
    return jax.sharding.reshard(weight, P())


def on_each_device(function: _Function, in_specs: Any = None) -> _Function:
    """Runs `function` on each device's rows of the batch."""
    specs = by_row() if in_specs is None else in_specs
    return jax.shard_map(function, in_specs=specs, out_specs=by_row(), check_vma=False)
