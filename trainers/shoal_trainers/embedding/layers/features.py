"""Features, the inputs of a lookup. Single ids, sequences and bags all become weighted bags."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp
import numpy as np

Combiner = Literal["sum", "mean", "sqrtn"]


class Bag(NamedTuple):
    """Ids [batch, ..., size], with weights of the same shape. A weight of 0 is padding."""

    ids: Any
    weights: Any


@dataclass(frozen=True)
class Feature:
    """An input that is looked up in `table`.

    Without a combiner, each id gives an embedding. With one, the ids' last axis is a bag, which is
    pooled into one embedding.

    Negative ids are padding, and so is `padding_id`. Padding reads as zeros and is never trained.
    """

    table: str
    combiner: Combiner | None = None
    padding_id: int | None = None

    def __post_init__(self) -> None:
        if self.combiner not in (None, *get_args(Combiner)):
            raise ValueError(f"combiner = {self.combiner!r}: should be sum, mean, sqrtn or None")

    def as_bag(self, name: str, given: Any, rows: int) -> Bag:
        """Returns ids and weights. A traced id cannot raise, so one out of range weighs NaN."""
        ids, weights = given if isinstance(given, Bag) else (given, None)
        ids = ids if isinstance(ids, jax.Array) else np.asarray(ids)
        self._check(name, ids, weights, rows)
        ids = jnp.asarray(ids, jnp.int32)
        weights = jnp.where(ids < rows, 1.0 if weights is None else weights, jnp.nan)
        padding = ids < 0 if self.padding_id is None else (ids < 0) | (ids == self.padding_id)
        bag = Bag(ids, jnp.where(padding, 0, weights).astype(jnp.float32))
        return bag if self.combiner else Bag(bag.ids[..., None], bag.weights[..., None])

    def combiner_weights(self, weights: jax.Array) -> jax.Array:
        """Normalises the weights, so that the combiner becomes a weighted sum."""
        if self.combiner in (None, "sum"):
            return weights
        total = jnp.sum(weights if self.combiner == "mean" else weights**2, -1, keepdims=True)
        divisor = total if self.combiner == "mean" else jnp.sqrt(total)
        return jnp.where(total == 0, 0, weights / divisor)

    def _check(self, name: str, ids: Any, weights: Any, rows: int) -> None:
        if not jnp.issubdtype(ids.dtype, jnp.integer) or ids.ndim < 1 + bool(self.combiner):
            wanted = "[batch, ..., bag]" if self.combiner else "[batch, ...]"
            raise ValueError(
                f"feature {name!r} takes integers of shape {wanted}, not {ids.dtype}{[*ids.shape]}"
            )
        if weights is not None and np.shape(weights) != ids.shape:
            raise ValueError(
                f"feature {name!r} has ids of shape {ids.shape} but weights of {np.shape(weights)}"
            )
        if isinstance(ids, np.ndarray):
            highest = ids[ids != self.padding_id].max(initial=0)
            if highest >= rows:
                raise ValueError(
                    f"feature {name!r} has the id {highest}, and table {self.table!r} has "
                    f"{rows} rows; add rows, or hash the ids"
                )
