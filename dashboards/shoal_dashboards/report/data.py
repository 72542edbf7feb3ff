"""The plain data that a report is drawn from."""

from dataclasses import dataclass
from typing import Any

# What wall time is spent on, in the order shown. The first is goodput.
COUNTED, REPEATED = "Steps that counted", "Steps trained again"
STARTING, COMPILING, BETWEEN = "Starting", "Compiling", "Evaluating, saving, changing stage"
WAITING, RECOVERING, RESIZING = "Waiting for slices", "Recovering", "Resizing"
ACTIVITIES = (COUNTED, REPEATED, BETWEEN, COMPILING, STARTING, WAITING, RECOVERING, RESIZING)


@dataclass(frozen=True)
class ReportData:
    """Everything that a report shows. Times are in seconds since the run's first launch."""

    status: dict[str, Any]  # as `shoal status --json` prints it
    accelerator: str | None
    updated_at: float  # Unix time of the latest event; 0 if there is none
    duration_s: float
    metrics: list[dict[str, Any]]  # as `shoal metrics` prints them
    stages: list[dict[str, Any]]  # `name`, `first_step` and `steps`
    meshes: list[dict[str, Any]]  # `stage`, `axes` as text, and `device_assignment` or None
    tables: dict[str, dict[str, Any]]  # the latest `step` and `rows` of each matrix metric
    incidents: list[dict[str, Any]]  # `time`, `step` and `cause`
    host_counts: list[tuple[float, int]]  # each change: its time, and the new count
    seconds: dict[str, float]  # wall time by activity
