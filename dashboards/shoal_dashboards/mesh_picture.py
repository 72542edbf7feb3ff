"""A mesh in the terminal: its axes, each host's coordinates on them, and the parameters' shards."""

import math
from typing import Any

from rich.console import Group
from rich.table import Table
from rich.text import Text

_MAX_HOSTS = 256
_MAX_SHARDINGS = 8
_LINKS = {None: "inside a host", "hosts": "across hosts", "slices": "across slices"}
_SHORT = {"pipeline": "pipe", "context": "ctx", "tensor_transpose": "t.t.", "experts group": "E"}
_SHORT |= {"context group": "C"}


def mesh_picture(mesh: dict[str, Any], width: int) -> Group:
    parts = [_axes(mesh), *_hosts(mesh["hosts"], width), "", _shardings(mesh["parameters"])]
    return Group(*parts)


def _axes(mesh: dict[str, Any]) -> Table:
    table = Table("Axis", "Devices", "Runs", box=None)
    for axis, found in mesh["axes"].items():
        if found["size"] > 1:
            table.add_row(axis, str(found["size"]), _LINKS[found["crosses"]])
    for name, group in mesh["groups"].items():
        if group["size"] > 1:
            over = f" ({' x '.join(group['axes'])})" if "axes" in group else ""
            title = f"{_SHORT[f'{name} group']}: a group that shares the {name}{over}"
            table.add_row(title, str(group["size"]), _LINKS[group["crosses"]])
    if not table.rows:
        table.add_row("none", "1", _LINKS[None])
    return table


def _hosts(hosts: list[dict[str, Any]], width: int) -> list[Any]:
    """Returns a line for each host, in as many columns as fit the width."""
    if not (names := list(hosts[0]["devices"])):
        return []
    shown, of_slices = hosts[:_MAX_HOSTS], hosts[-1]["slice"] > 0
    header = ["slice"] * of_slices + ["host", *(_SHORT.get(name, name) for name in names)]
    rows = [
        [str(host["slice"])] * of_slices
        + [str(host["rank"]), *map(_ranges, host["devices"].values())]
        for host in shown
    ]
    widths = [max(map(len, cells)) for cells in zip(header, *rows, strict=True)]
    title, *lines = (" ".join(map(str.rjust, row, widths)) for row in (header, *rows))
    columns = max(1, min(math.ceil(len(lines) / 8), (width + 2) // (len(title) + 3)))
    height = math.ceil(len(lines) / columns)
    grid = [Text(" " + " | ".join(lines[row::height])) for row in range(height)]
    heading = Text(" " + " | ".join([title] * math.ceil(len(lines) / height)), "bold")
    more = [f" and {len(hosts) - len(shown)} more; --json has all"] * (len(hosts) > len(shown))
    about = "\n Each host's devices in order: one number if all have it, a-b if they count up."
    return [about, heading, *grid, *more]


def _ranges(values: list[int]) -> str:
    if len(set(values)) == 1:
        return str(values[0])
    counts_up = values == list(range(values[0], values[-1] + 1))
    return f"{values[0]}-{values[-1]}" if counts_up else ",".join(map(str, values))


def _shardings(parameters: list[dict[str, Any]]) -> Table:
    """Returns a table of the largest parameter with each distinct sharding."""
    kinds: dict[str, list[dict[str, Any]]] = {}
    for array in sorted(parameters, key=lambda array: -math.prod(array["shape"])):
        kinds.setdefault(repr(array["split"]) if any(array["split"]) else "", []).append(array)
    table = Table("Parameter", "Shape", "Split by", "On a device", box=None)
    for column in table.columns:
        column.overflow = "fold"
    for largest, *alike in list(kinds.values())[:_MAX_SHARDINGS]:
        splits = (" ".join(f"{a}={n}" for a, n in axes.items()) or "-" for axes in largest["split"])
        name = largest["path"] + f" (+{len(alike)} alike)" * bool(alike)
        cells = name, str(largest["shape"]), f"[{', '.join(splits)}]", str(largest["shard"])
        table.add_row(*map(Text, cells))
    return table
