"""Remat (activation checkpointing): which arrays a layer saves for its backward pass, and where.

The backward pass recomputes every array that the policy does not name.
"""

from collections.abc import Callable
from typing import Any, Literal, TypeVar

import jax
from jax import ad_checkpoint

from shoal.job.memory import MemoryPolicy, Remat
from shoal.parallel.memory_spaces import ON_HOST

_Tree = TypeVar("_Tree")
CheckpointName = Literal["input", "topk", "attention", "matmul", "small", "weights"]

# `small` includes the routing, since recomputing it could round to other experts.
_ALWAYS_ON_DEVICE: tuple[CheckpointName, ...] = ("small", "weights")
SAVED_ACTIVATIONS: dict[Remat, tuple[CheckpointName, ...]] = {
    "none": ("input", "topk", "attention", "matmul"),
    "selective": ("input", "topk", "attention"),
    "full": ("input", "topk"),
}


def checkpoint_name(tree: _Tree, name: CheckpointName) -> _Tree:
    """Tags each array of a tree, so that the remat policy can save it."""
    return jax.tree.map(lambda array: ad_checkpoint.checkpoint_name(array, name), tree)


def remat(layer: Callable[..., Any], memory: MemoryPolicy) -> Callable[..., Any]:
    """Wraps a layer in `jax.checkpoint`, with the policy that the job's `memory` block asks for."""
    activations, offload = SAVED_ACTIVATIONS[memory.remat], memory.offload_activations
    policy = jax.checkpoint_policies.save_and_offload_only_these_names(
        names_which_can_be_saved=_ALWAYS_ON_DEVICE + (() if offload else activations),
        names_which_can_be_offloaded=activations if offload else (),
        offload_src="device",
        offload_dst=ON_HOST,
    )
    # XLA unrolls a scan over one layer, and CSE would then undo the recomputation.
    return jax.checkpoint(layer, policy=policy, prevent_cse=memory.remat != "none")
