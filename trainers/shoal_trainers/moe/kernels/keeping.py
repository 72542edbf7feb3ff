"""What a layer may keep for its backward pass. It computes everything else again."""

from typing import Literal, TypeVar

import jax
from jax.ad_checkpoint import checkpoint_name

_Tree = TypeVar("_Tree")
Kind = Literal["input", "routing", "attention", "product"]


def kept(kind: Kind, tree: _Tree) -> _Tree:
    return jax.tree.map(lambda array: checkpoint_name(array, kind), tree)
