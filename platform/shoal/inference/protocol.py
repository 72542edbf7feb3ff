"""The optional parts of a trainer that serve a saved model: eval, generate and adapter export.

`shoal eval` and `shoal generate` give the trainer the saved model as `model.pretrained`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

if TYPE_CHECKING:
    from pathlib import Path

    import jax
    import numpy as np

    from shoal.checkpoint.reader import StoredModel
    from shoal.data.ingest.conventions import Vocabulary
    from shoal.data.mixture import Mixture
    from shoal.job.data import Data
    from shoal.job.spec import Split, StageSpec
    from shoal.parallel.layout import Layout
    from shoal.trainer import Batch, Model, Source


class _Infers(Protocol):
    @property
    def context_length(self) -> int:
        """The most tokens that the model was made to see at once."""

    def idle_model_keys(self) -> Iterable[str]:
        """Returns a message for each given key under `model` that has no effect."""


class Scorer(Protocol):
    def sums(self, model: Model, batch: Batch) -> dict[str, jax.Array]:
        """Returns the number of scored `tokens`, and each metric's sum over them. It is pure."""

    def trimmed(self, batch: Batch) -> Batch:
        """Returns a NumPy batch with as little padding as the mesh allows."""


@runtime_checkable
class Scores(_Infers, Protocol):
    """Optional: for `shoal eval`."""

    def source(self, data: Data, split: Split) -> Source | Mixture: ...

    def scorer(self, spec: StageSpec, layout: Layout) -> Scorer: ...


class Jit(Protocol):
    """Like `jax.jit`, with the platform's compiler options and compilation cache."""

    def __call__(
        self, name: str, function: Callable[..., Any], donated: tuple[int, ...] = ()
    ) -> Callable[..., Any]: ...


class Decoding(Protocol):
    def feed(self, tokens: Sequence[int]) -> np.ndarray:
        """Appends tokens to the text, and returns the logits of the next one."""


class Decoder(Protocol):
    def begin(self, length: int) -> Decoding:
        """Starts an empty text, which will have at most `length` tokens."""


@runtime_checkable
class Generates(_Infers, Protocol):
    """Optional: for `shoal generate`."""

    @property
    def vocabulary(self) -> Vocabulary: ...

    def companions(self, data: Data) -> dict[str, bytes]:
        """Any `generation_config.json` among these files names more end tokens."""

    def decoder(self, model: Model, layout: Layout, jit: Jit) -> Decoder:
        """The layout has one device. The decoder may consume the model's arrays."""


@runtime_checkable
class ExportsAdapter(Protocol):
    """Optional: for `shoal export --adapter`."""

    def export_adapter(
        self, stored: StoredModel, folder: Path, dtype: str | None, base: str | None
    ) -> None:
        """Writes the adapters alone, or raises `JobError`. `base` is `model.pretrained`."""
