"""What a job's settings mean for the coordinator."""

from collections.abc import Sequence
from dataclasses import dataclass

from shoal.job.cluster import Cluster, Slices
from shoal.job.schema import Checkpoint, Job


@dataclass(frozen=True)
class Rules:
    stages: tuple[tuple[int, Slices], ...]  # each stage's last step and size
    cluster: Cluster
    checkpoint: Checkpoint

    @classmethod
    def of(cls, job: Job) -> "Rules":
        stages, last_step = [], 0
        for stage in job.stages:
            last_step += stage.steps
            stages.append((last_step, stage.cluster.slices))
        return cls(tuple(stages), job.cluster, job.checkpoint)

    @property
    def total_steps(self) -> int:
        return self.stages[-1][0]

    def span_after(self, step: int) -> tuple[int, Slices]:
        """The size that the next step asks for, and the last step before that changes."""
        (last_step, size), *later = [stage for stage in self.stages if stage[0] > step]
        for later_step, later_size in later:
            if later_size != size:
                break
            last_step = later_step
        return last_step, size

    def retained(self, steps: Sequence[int]) -> tuple[int, ...]:
        """Of ascending checkpoints: the newest few, each stage's final one, and the milestones."""
        newest, every = steps[-self.checkpoint.keep :], self.checkpoint.keep_every
        finals = {last_step for last_step, _ in self.stages}
        return tuple(s for s in steps if s in newest or s in finals or (every and s % every == 0))
