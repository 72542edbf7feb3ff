"""What a layer keeps for its backward pass, and where. It computes everything else again."""

from collections.abc import Callable
from typing import Any, Literal, TypeVar

import jax
from jax.ad_checkpoint import checkpoint_name

from shoal.job.memory import MemoryPolicy, Remat
from shoal.parallel.memory_spaces import ON_HOST

_Tree = TypeVar("_Tree")
Kind = Literal["input", "attention", "product", "small", "weights"]

# `small` has the routing, which computed again could round to another choice.
_ON_DEVICE: tuple[Kind, ...] = ("small", "weights")
ACTIVATIONS: dict[Remat, tuple[Kind, ...]] = {
    "none": ("input", "attention", "product"),
    "selective": ("input", "attention"),
    "full": ("input",),
}


def kept(kind: Kind, tree: _Tree) -> _Tree:
    return jax.tree.map(lambda array: checkpoint_name(array, kind), tree)


def keeping(savings: MemoryPolicy, layer: Callable[..., Any]) -> Callable[..., Any]:
    activations = ACTIVATIONS[savings.remat]
    policy = jax.checkpoint_policies.save_and_offload_only_these_names(
        names_which_can_be_saved=_ON_DEVICE + activations * (not savings.offload_activations),
        names_which_can_be_offloaded=activations * savings.offload_activations,
        offload_src="device",
        offload_dst=ON_HOST,
    )
    # The compiler unrolls a loop over one layer, and would then merge the two computations.
    return jax.checkpoint(layer, policy=policy, prevent_cse=savings.remat != "none")
