"""A stage as it runs: its settings, and its place in the job and in the data."""

from pathlib import Path
from typing import Literal

from pydantic import Field

from shoal.job.schema import StageConfig
from shoal.job.section import Section

Split = Literal["train", "eval"]


class SourceCursor(Section):
    """One prepared source of a split."""

    fingerprint: str
    share: float
    order: int  # which of the seed's shuffles it has
    start: int = 0  # the examples that it gave under earlier mixtures


class StageSpec(StageConfig):
    index: int
    seed: int
    first_step: int
    first_example: int
    fingerprints: dict[Split, str]  # of the data sources
    draws: dict[Split, tuple[SourceCursor, ...]] = Field(default_factory=dict)
    data_root: Path
    skip_batches: tuple[tuple[int, int], ...] = ()  # the job's ranges that begin in this stage

    @property
    def last_step(self) -> int:
        return self.first_step + self.steps - 1

    def key(self, name: str) -> str:
        """The dotted key of one of this stage's settings, for messages."""
        return f"stages.{self.index}.{name}"

    def data_folder(self, split: Split) -> Path:
        """Where the split's source was prepared, unless it is a mixture."""
        return self.data_root / self.fingerprints[split]

    def example_indices(self, step: int) -> range:
        """The global batch of a step: a function of the step alone."""
        skipped = sum(last - first + 1 for first, last in self.skip_batches if first <= step)
        start = self.first_example + (step - self.first_step + skipped) * self.data.batch_size
        return range(start, start + self.data.batch_size)
