"""A run's status in the terminal."""

import sys
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from shoal_dashboards.replays import describe_difference

_INCIDENTS = 50


def show_status(status: dict[str, Any]) -> None:
    console = Console(width=None if sys.stdout.isatty() else 1000)  # a pipe gets whole lines
    detail = f" ({status['detail']})" if status["detail"] else ""
    stage = f" in stage {status['stage']}" if status["stage"] else ""
    console.print(Text(f"{status['name']}: {status['state']}{detail}", "bold"), soft_wrap=True)
    console.print(
        Text(
            f"Step {status['step']} of {status['total_steps']}{stage}; "
            f"{status['committed_step']} saved; goodput {status['goodput']:.0%}"
        ),
        soft_wrap=True,
    )
    if kept := status["checkpoints"]:
        console.print(f"Checkpoints: {', '.join(map(str, kept))}", highlight=False)
    if compared := status["replays"]["compared"]:
        differences = status["replays"]["differences"]
        console.print(
            f"Steps trained again: {compared}, of which {len(differences)} differed",
            highlight=False,
        )
        for difference in differences:
            console.print(Text(describe_difference(difference), "yellow"), soft_wrap=True)
    for key, title in (("cordoned", "Cordoned"), ("stragglers", "Steadily slow")):
        for node in status[key]:
            text = f"{title}: node {node['node']} ({node['node_id'][:8]}): {node['reason']}"
            console.print(Text(text, "yellow"), soft_wrap=True)
    incidents = [
        incident | {"phases": _phases(incident), "restored_from": incident["restored_from"] or ""}
        for incident in status["incidents"][-_INCIDENTS:]
    ]
    for rows, columns in (
        (status["hosts"], ("slice", "rank", "node", "pid")),
        (incidents, ("step", "steps_lost", "restored_from", "downtime_s", "cause", "phases")),
    ):
        if rows:
            table = Table(*columns, box=None)
            for row in rows:
                table.add_row(*(Text(str(row[column])) for column in columns))
            console.print("", table)
    if (count := len(status["incidents"])) > _INCIDENTS:
        console.print(f"These are the last {_INCIDENTS} of {count:,} incidents; --json lists all")


def _phases(incident: dict[str, Any]) -> str:
    phases = incident["phases_s"].items()
    return ", ".join(f"{phase} {seconds:.1f}" for phase, seconds in phases if seconds >= 0.05)
