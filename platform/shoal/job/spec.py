"""A stage as it runs: its settings, and its position in the job and in the data."""

from pathlib import Path
from typing import Literal

from pydantic import Field

from shoal.job.schema import StageConfig
from shoal.job.section import Section

Split = Literal["train", "eval"]


class SourceCursor(Section):
    """One prepared source of a split, and where a stage starts to read it."""

    fingerprint: str
    share: float  # its fraction of the mixture's examples
    order: int  # added to the job's seed, so that each source has its own shuffle
    start: int = 0  # the number of examples that it supplied to earlier mixtures


class StageSpec(StageConfig):
    """What `Trainer.stage` receives. The journal stores it, so its field names are fixed."""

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
        """Returns the dotted key of one of this stage's settings, for messages."""
        return f"stages.{self.index}.{name}"

    def data_folder(self, split: Split) -> Path:
        """Returns the folder that the split's `Source.prepare` filled, as this host sees it.

        A mixture has no folder of its own: use `data_root / cursor.fingerprint` for each of its
        `draws`. A held-out fraction has none either, since it is part of `train`.
        """
        return self.data_root / self.fingerprints[split]

    def example_indices(self, step: int) -> range:
        """Returns the indices of a step's global batch, which depend on the step alone."""
        skipped = sum(last - first + 1 for first, last in self.skip_batches if first <= step)
        start = self.first_example + (step - self.first_step + skipped) * self.data.batch_size
        return range(start, start + self.data.batch_size)
