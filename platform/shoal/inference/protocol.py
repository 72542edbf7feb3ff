"""The optional parts of a trainer that serve a saved model: eval, generate and adapter export.

`shoal eval` and `shoal generate` give the trainer the saved model as `model.pretrained`.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol, runtime_checkable

if TYPE_CHECKING:
    from pathlib import Path

    import jax

    from shoal.checkpoint.reader import StoredModel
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


@runtime_checkable
class ExportsAdapter(Protocol):
    """Optional: for `shoal export --adapter`."""

    def export_adapter(
        self, stored: StoredModel, folder: Path, dtype: str | None, base: str | None
    ) -> None:
        """Writes the adapters alone, or raises `JobError`. `base` is `model.pretrained`."""
