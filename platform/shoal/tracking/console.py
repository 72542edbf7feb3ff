"""Shows a run's progress: a progress bar in a terminal, plain lines elsewhere."""

import math
from contextlib import suppress
from datetime import timedelta
from typing import Self

import rich.console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from rich.text import Text

from shoal.tracking import events
from shoal.tracking.journal import Entry
from shoal_dashboards.units import format_bytes

_LINE_EVERY_S = 10.0
_HOSTS_SHOWN = 8
_SOURCES = {"memory": "memory", "peer": "a peer's memory", "storage": "storage"}
_MEMORY = {
    "active": "active",
    "peak": "peak",
    "planned": "planned",
    "reserved": "reserved",
    "largest_free_block": "in the largest free block",
    "driver": "by the driver",
    "host_rss": "host RSS",
}


class Console:
    def __init__(self, output: rich.console.Console | None = None) -> None:
        self._output = output or rich.console.Console()
        self._bar = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            MofNCompleteColumn(),
            TextColumn("{task.fields[figures]}", markup=False),
            console=self._output,
            transient=True,
            refresh_per_second=2,
        )
        self._task = self._bar.add_task("starting", total=None, figures="")
        self._live = self._output.is_terminal or self._output.is_jupyter
        self._total = self._hosts = 0
        self._stage_ends: set[int] = set()
        self._step_time = self._last_line = 0.0
        self._memory_to_show, self._has_started = "", False

    def __enter__(self) -> Self:
        if self._live:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            with suppress(OSError):
                self._bar.stop()

    def say(self, text: str, style: str = "") -> None:
        # A closed pipe or terminal must not stop training. Rich exits on a closed pipe.
        with suppress(OSError, SystemExit, UnicodeError):
            self._output.print(Text(text, style), soft_wrap=True)

    def warn(self, text: str) -> None:
        self.say(f"warning: {text}", "yellow")

    def show(self, entry: Entry) -> None:
        match entry.event:
            case events.Launched(job=job, stages=stages, restore_step=step):
                self._stage_ends = {stage["first_step"] + stage["steps"] - 1 for stage in stages}
                self._total = max(self._stage_ends)
                self._bar.update(self._task, total=self._total, completed=step)
                if step < self._total:
                    verb = f"Resuming after step {step} of" if step else "Starting"
                    self.say(f"{verb} {job['name']} in {job['run_dir']}", "bold")
            case events.StateChanged("waiting", detail):
                self.say(f"Waiting: {detail}")
            case events.HostsAssigned(hosts) if hosts and len(hosts) != self._hosts:
                if self._hosts:
                    self.say(f"Hosts: from {self._hosts} to {len(hosts)}", "bold")
                self._hosts = len(hosts)
            case events.StageStarted(stage, mesh, parameters, trained, memory):
                self._memory_to_show = memory
                self.say(
                    f"Stage {stage}: training {trained:,} of {parameters:,} parameters, {mesh}"
                )
                if not self._has_started:
                    self.say(
                        "Getting the weights and compiling; a large model takes minutes", "dim"
                    )
                self._has_started = True
                self._bar.update(self._task, description=stage, figures="compiling")
                self._step_time = self._last_line = 0.0
            case events.Stepped() as stepped:
                self._show_step(stepped, entry.time)
            case events.Measured(_, _, values) if "memory/active_bytes" in values:
                self._show_memory(values)
            case events.Profiled(stage, text):
                self.say(f"Memory profile of {stage}\n{text}")
            case events.Measured(step, _, values):
                shown = "  ".join(f"{name} {value:.4f}" for name, value in values.items())
                self.say(f"step {step}/{self._total}  {shown}", "cyan")
            case events.Incident(over=False) as incident:
                self.warn(f"after step {incident.step}, {incident.cause}")
            case events.Incident(steps_lost=lost, downtime_s=downtime, restored_from=source):
                restored = f"; restored from {_SOURCES[source]}" if source else ""
                self.say(f"Downtime {downtime:.1f} s; steps to train again: {lost}{restored}")
            case events.Notice(text):
                self.warn(text)

    def _show_memory(self, values: dict[str, float]) -> None:
        """Prints the memory metrics, but only once after each start of a stage."""
        if not self._memory_to_show:
            return
        sizes = {name: values.get(f"memory/{key}_bytes") for key, name in _MEMORY.items()}
        figures = ", ".join(f"{format_bytes(size)} {name}" for name, size in sizes.items() if size)
        each = (values.get(f"memory/host_{rank}/active_bytes") for rank in range(_HOSTS_SHOWN))
        if by_host := ", ".join(map(format_bytes, filter(None, each))):
            figures += f"; active by host: {by_host}{', ...' * (self._hosts > _HOSTS_SHOWN)}"
        self.say(f"Memory, {self._memory_to_show}: {figures}", "dim")
        self._memory_to_show = ""

    def _show_step(self, stepped: events.Stepped, now: float) -> None:
        step, values = stepped.step, stepped.values
        seconds = values["step_time_s"]
        self._step_time = 0.8 * (self._step_time or seconds) + 0.2 * seconds
        left = timedelta(seconds=round((self._total - step) * self._step_time))
        figures = (
            f"loss {values.get('loss', math.nan):.4f}  "
            f"{values['tokens_per_s']:,.0f} tokens/s  {left} left"
        )
        self._bar.update(self._task, completed=step, figures=figures)
        due = not self._bar.live.is_started and now - self._last_line >= _LINE_EVERY_S
        if due or step in self._stage_ends:
            self.say(f"step {step}/{self._total}  {figures}")
            self._last_line = now
