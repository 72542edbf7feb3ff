"""Refuses examples that would change on their way into a batch of fixed shapes and types."""

import jax
import numpy as np

from shoal.errors import JobError
from shoal.trainer import Batch


def check_examples(examples: Batch, abstract: Batch | None = None) -> None:
    """`abstract` is the batch that the step was compiled for."""
    if abstract and (unknown := examples.keys() - abstract.keys()):
        raise JobError(
            f"the examples have an array {min(unknown)!r}, which the first example lacks"
        )
    for name, given in examples.items():
        array, about = np.asarray(given), f"the examples' array {name!r}"
        if not jax.dtypes.issubdtype(array.dtype, np.number) and array.dtype != bool:
            raise JobError(f"{about} holds {array.dtype}, and a batch holds numbers; encode it")
        like = abstract[name] if abstract else array
        dtype = jax.dtypes.canonicalize_dtype(like.dtype)
        if array.shape[1:] != like.shape[1:]:
            raise JobError(
                f"{about} has the shape {array.shape[1:]} for each example, but had "
                f"{like.shape[1:]} for the first; pad all examples to one shape"
            )
        if array.dtype != dtype and (changed := _changed_by_cast(array, dtype)).size:
            raise JobError(
                f"{about} holds {changed[0]}, which does not fit the {dtype} that JAX gives it; "
                "scale or renumber its values, and give it the same type in every example"
            )


def _changed_by_cast(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Rounding a float is no change."""
    with np.errstate(all="ignore"):
        cast = array.astype(dtype)
    if jax.dtypes.issubdtype(dtype, np.inexact):
        return array[np.isfinite(array) & ~np.isfinite(cast)]
    return array[cast != array]
