"""A job's plan in the terminal."""

import shlex
import sys
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from shoal_dashboards.mesh_picture import mesh_picture
from shoal_dashboards.units import format_bytes

_METHODS = {
    "estimate": "an estimate from shapes",
    "compiled": "the compiler's figures; nothing was run",
}
_SMALLEST_PART = 0.02  # of a step's time, that gets a row
_PARTS = {
    "weights": "Weights",
    "gradients": "Gradients",
    "optimizer_state": "Optimizer state",
    "temporaries": "Temporaries",
}


def show_plan(plan: dict[str, Any]) -> None:
    console = Console(width=None if sys.stdout.isatty() else 160, highlight=False)

    def say(text: str, style: str = "") -> None:
        console.print(Text(text, style), soft_wrap=True)

    stages = plan["stages"]
    say(f"{plan['name']} on {_cluster(plan['cluster'])}", "bold")
    for number, stage in enumerate(stages):
        if all(stage["mesh"] != earlier["mesh"] for earlier in stages[:number]):
            names = ", ".join(other["name"] for other in stages if other["mesh"] == stage["mesh"])
            say(f"\nThe mesh of {names}", "bold")
            console.print(mesh_picture(stage["mesh"], console.width))
    say(f"\nMemory: {_METHODS[plan['method']]}", "bold")
    console.print(_memory_table(plan))
    say("\nTime: an estimate from published rates; nothing was run", "bold")
    if any(stage["step_time_s"] for stage in stages):
        console.print(_time_table(plan))
    for assumption in plan["assumptions"]:
        say(assumption, "dim")
    for stage in (stage for stage in stages if "search" in stage):
        say(f"\nThe fastest settings found for stage {stage['name']}, by estimate", "bold")
        for found in stage["search"]:
            say(f"  {_summary(found)}\n    {shlex.join(found['overrides'])}")
        if not stage["search"]:
            say("  None fits with a fifth of each device's memory to spare")
    for notice in plan["notices"]:
        say(f"warning: {notice}", "yellow")
    for kind in ("device", "host") if plan["cluster"]["accelerator"] != "cpu" else ():
        if not plan[f"{kind}_limit_bytes"]:
            say(
                f"warning: a {kind}'s memory is not checked; set cluster.{kind}_memory_gib",
                "yellow",
            )
    for stage in (stage for stage in stages if stage["remedies"]):
        say(f"\nStage {stage['name']} does not fit. By estimate:", "bold red")
        for remedy in stage["remedies"]:
            device, host = (format_bytes(remedy[f"{kind}_bytes"]) for kind in ("device", "host"))
            verdict = "fits" if remedy["fits"] else "is not enough"
            say(f"  {' '.join(remedy['overrides'])} {verdict}: {device} a device, {host} a host")
        if not any(remedy["fits"] for remedy in stage["remedies"]):
            say("  Combine these, take more or larger machines, or set model.param_dtype=bfloat16")


def _table_of_sizes(plan: dict[str, Any]) -> tuple[Table, list[tuple[Any, Any]]]:
    """Returns a table with a column for each size of each stage, and those stages and sizes."""
    columns = [(stage, size) for stage in plan["stages"] for size in stage["sizes"]]
    table = Table("", box=None)
    for stage, size in columns:
        slices = f"\n{size['slices']} slices" * (len(stage["sizes"]) > 1)
        table.add_column(Text(stage["name"] + slices), justify="right")
    return table, columns


def _time_table(plan: dict[str, Any]) -> Table:
    table, columns = _table_of_sizes(plan)

    def row(title: str, values: Any, spec: str, style: str = "") -> None:
        cells = (Text(_formatted(value, spec) if value else "") for value in values)
        table.add_row(Text(title), *cells, style=style)

    row("Tokens", (stage["tokens"] for stage, _ in columns), ",")
    row("A step, s", (size["step_time_s"] for _, size in columns), "", "bold")
    parts = [size["step_time_parts_s"] or {} for _, size in columns]
    large = (name for p in parts for name in p if p[name] >= _SMALLEST_PART * sum(p.values()))
    for name in dict.fromkeys(large):
        row(f"  {name}", (of_size.get(name) for of_size in parts), "")
    row("MFU", (size["mfu"] for _, size in columns), ".1%")
    row("Days", (size["days"] for _, size in columns), "", "bold")
    row("Device hours", (size["device_hours"] for _, size in columns), "")
    return table


def _summary(found: dict[str, Any]) -> str:
    mfu = f", {found['mfu']:.1%} MFU" if found["mfu"] else ""
    return (
        f"{_formatted(found['step_time_s'])} s a step{mfu}, {_formatted(found['days'])} days, "
        f"{format_bytes(found['device_bytes'])} a device"
    )


def _formatted(value: float, spec: str = "") -> str:
    return format(value, spec or (",.0f" if value >= 100 else ".3g"))


def _memory_table(plan: dict[str, Any]) -> Table:
    table, columns = _table_of_sizes(plan)

    def row(title: str, cells: Any, style: str = "") -> None:
        table.add_row(title, *map(Text, cells), style=style)

    def of(limit: int | None) -> str:
        return f", of {format_bytes(limit)}" if limit else ""

    for title, key in (("Parameters", ""), ("  active", "active_"), ("  trainable", "trainable_")):
        row(title, (f"{stage[f'{key}parameters']:,}" for stage, _ in columns))
    row("Mode", (size["memory"].replace(" (", "\n(").replace(", ", ",\n") for _, size in columns))
    row("Micro-batch size", (str(size["microbatch_size"]) for _, size in columns))
    for key, title in _PARTS.items():
        row(title, (format_bytes(size["bytes"][key]) for _, size in columns))
    device, host = of(plan["device_limit_bytes"]), of(plan["host_limit_bytes"])
    row(
        f"A device{device}",
        (format_bytes(size["device_bytes"]) for _, size in columns),
        "bold",
    )
    row(f"A host{host}", (format_bytes(size["host_bytes"]) for _, size in columns))
    row("  snapshots", (format_bytes(size["snapshot_bytes"]) for _, size in columns))
    row("Fits", ("yes" if size["fits"] else "NO" for _, size in columns), "bold")
    return table


def _cluster(cluster: dict[str, Any]) -> str:
    kind = cluster.get("type") or cluster["accelerator"].upper()
    topology = f" ({cluster['topology']})" if "topology" in cluster else ""
    return (
        f"slices of {cluster['hosts_per_slice']} x {cluster['devices_per_host']} {kind}{topology}"
    )
