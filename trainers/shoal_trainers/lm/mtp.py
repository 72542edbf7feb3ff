"""The tokens that the multi-token prediction (MTP) modules read and predict."""

import jax
import jax.numpy as jnp

from shoal.trainer import Batch


def by_depth(batch: Batch, modules: int) -> list[Batch]:
    """Returns `inputs`, `targets` and `loss_mask` for the main model, and then for each module.

    Module k reads the token k ahead, and predicts the one after it if that is in the same document.
    """
    segments, depths = batch["segment_ids"], [batch]
    for k in range(1, modules + 1):
        scored = _ahead(batch["loss_mask"], k) & (_ahead(segments, k) == segments)
        inputs, targets = depths[-1]["targets"], _ahead(batch["targets"], k)
        depths.append({"inputs": inputs, "targets": targets, "loss_mask": scored})
    return depths


def _ahead(array: jax.Array, offset: int) -> jax.Array:
    return jnp.pad(array, [(0, 0), (0, offset)])[:, offset:]
