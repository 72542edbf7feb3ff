"""The optional parts of a trainer that `shoal eval` and `shoal generate` use.

Both commands give the trainer the saved model as `model.pretrained`, and call its `load`.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol, runtime_checkable

if TYPE_CHECKING:
    import jax

    from shoal.job.spec import StageSpec
    from shoal.parallel.layout import Layout
    from shoal.trainer import Batch, Model


class Scorer(Protocol):
    def sums(self, model: Model, batch: Batch) -> dict[str, jax.Array]:
        """Returns the number of scored `tokens`, and each metric's sum over them. It is pure."""

    def trimmed(self, batch: Batch) -> Batch:
        """Returns a NumPy batch without the padding that ends all of its sequences."""


@runtime_checkable
class Scores(Protocol):
    """Optional: for `shoal eval`."""

    @property
    def context_length(self) -> int:
        """The most tokens that the model was made to see at once."""

    def scorer(self, spec: StageSpec, layout: Layout) -> Scorer: ...
