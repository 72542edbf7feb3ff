"""What a Python program can do with a job or a run. The `shoal` command calls the same code."""

from shoal.sdk.runs import Run, run

__all__ = ["Run", "run"]
