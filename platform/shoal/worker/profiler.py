"""Records a JAX profiler trace of the steps in `tracking.trace_steps`."""

from collections.abc import Callable
from pathlib import Path

import jax

from shoal.rundir.directory import RunDirectory
from shoal.storage.outages import as_storage_errors
from shoal.worker.channel import Channel


class Profiler:
    def __init__(
        self, steps: tuple[int, int] | None, directory: RunDirectory, drain: Callable[[], None]
    ) -> None:
        """`drain` waits for the steps that are under way."""
        self._steps = range(steps[0], steps[1] + 1) if steps else range(0)
        self._directory, self._drain = directory, drain
        self._recording: Path | None = None

    @as_storage_errors()
    def before(self, step: int) -> None:
        if step in self._steps and not self._recording:
            self._drain()
            options = jax.profiler.ProfileOptions()
            options.python_tracer_level = 0  # it would slow the steps down
            self._recording = self._directory.traces / f"step-{step}-rank-{jax.process_index()}"
            jax.profiler.start_trace(self._recording, profiler_options=options)

    @as_storage_errors()
    def after(self, step: int, is_last: bool, channel: Channel) -> None:
        if self._recording and (is_last or step + 1 not in self._steps):
            self._drain()
            channel.enter("trace")  # writing a large one takes longer than a step may
            jax.profiler.stop_trace()
            self._directory.publish(self._recording)
            self._recording = None
