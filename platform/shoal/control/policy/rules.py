"""The job's settings that the state machine needs: stage sizes, budgets and retention."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest

from shoal.job.cluster import Cluster, Slices
from shoal.job.schema import Checkpoint, Job


@dataclass(frozen=True)
class Sizes:
    """The numbers of slices that a stage can run on."""

    min: int
    max: int
    too_small: frozenset[int] = frozenset()  # sizes in that range that cannot hold the stage

    @classmethod
    def of(cls, slices: Slices, too_small: frozenset[int]) -> "Sizes":
        usable = [size for size in range(slices.min, slices.max + 1) if size not in too_small]
        return cls(usable[0], usable[-1], too_small)

    def nearest(self, slices: int) -> int:
        """Returns the largest allowed size up to `slices`, or else the minimum."""
        downwards = range(min(slices, self.max), self.min, -1)
        return next((size for size in downwards if size not in self.too_small), self.min)


@dataclass(frozen=True)
class Rules:
    stages: tuple[tuple[int, Sizes], ...]  # each stage's last step and size
    cluster: Cluster
    checkpoint: Checkpoint

    @classmethod
    def of(cls, job: Job, too_small: Sequence[frozenset[int]] = ()) -> "Rules":
        stages, last_step = [], 0
        for stage, sizes in zip_longest(job.stages, too_small):
            assert stage.steps  # checking a job turns epochs and tokens into steps
            last_step += stage.steps
            stages.append((last_step, Sizes.of(stage.cluster.slices, sizes or frozenset())))
        return cls(tuple(stages), job.cluster, job.checkpoint)

    @property
    def total_steps(self) -> int:
        return self.stages[-1][0]

    def span_after(self, step: int) -> tuple[int, Sizes]:
        """Returns the last step that has the same sizes as `step + 1`, and those sizes."""
        (last_step, size), *later = [stage for stage in self.stages if stage[0] > step]
        for later_step, later_size in later:
            if later_size != size:
                break
            last_step = later_step
        return last_step, size

    def save_after(self, step: int) -> int:
        """Returns the next step of which the job asks for a checkpoint."""
        periods = filter(None, (self.checkpoint.every_steps, self.checkpoint.keep_every))
        ends = (last_step for last_step, _ in self.stages if last_step > step)
        return min(*ends, *(step + period - step % period for period in periods))

    def retained(self, steps: Sequence[int]) -> tuple[int, ...]:
        """Returns the checkpoints to keep: the newest, each stage's last, and `keep_every`'s."""
        newest, every = steps[-self.checkpoint.keep :], self.checkpoint.keep_every
        finals = {last_step for last_step, _ in self.stages}
        return tuple(s for s in steps if s in newest or s in finals or (every and s % every == 0))
