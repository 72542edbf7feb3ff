"""A run's status in the terminal."""

from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text


def show_status(status: dict[str, Any]) -> None:
    console = Console()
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
    for rows, columns in (
        (status["hosts"], ("slice", "rank", "node", "pid")),
        (status["incidents"], ("step", "steps_lost", "downtime_s", "cause")),
    ):
        if rows:
            table = Table(*columns, box=None)
            for row in rows:
                table.add_row(*(Text(str(row[column])) for column in columns))
            console.print("", table)
