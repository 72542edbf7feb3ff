"""Fills the report's template."""

import itertools
import re
from datetime import UTC, datetime
from operator import itemgetter
from typing import Any

from shoal_dashboards.report import charts
from shoal_dashboards.report.charts import Chart, Interval, Series
from shoal_dashboards.report.data import ACTIVITIES, ReportData
from shoal_dashboards.report.templates import template

CURVES = {
    "indexer/recall": "Indexer recall",
    "eval/auc": "Held-out AUC",
    "eval/accuracy": "Held-out accuracy",
    "grad_norm": "Gradient norm",
    "tokens_per_s": "Tokens a second",
}
_MEMORY = {
    "Planned for a step": "planned",
    "Peak": "peak",
    "Planned state": "planned_state",
    "Active between steps": "active",
}
_UNITS = (("seconds", 1), ("minutes", 60), ("hours", 3600))


def render(report: ReportData) -> str:
    """Returns the report as one self-contained HTML page."""
    return template("page.html").render(
        report=report,
        status=report.status,
        as_of=datetime.fromtimestamp(report.updated_at, UTC),
        frame=charts,
        curves=[chart for chart in _curves(report) if chart.series],
        hosts=_hosts(report),
        activities=ACTIVITIES,
        memory=_memory(report),
        meshes=_meshes(report),
    )


def loss_terms(keys: set[str]) -> list[str]:
    """Lists the metrics that are terms of the loss, with the language model's first."""
    terms = (key for key in keys if key.startswith("loss/"))
    return sorted(terms, key=lambda key: (key != "loss/lm", key == "loss/balance", key))


def _curves(report: ReportData) -> list[Chart]:
    rows = report.metrics
    if not (report.stages and rows):
        return []
    marks = [Interval(i["step"], i["step"], i["cause"]) for i in report.incidents]
    extent = rows[0]["step"] - 1, max(rows[-1]["step"], *(mark.end for mark in marks), 0)
    bands = [
        Interval(stage["first_step"] - 1, stage["first_step"] - 1 + stage["steps"], stage["name"])
        for stage in report.stages
        if extent[0] - stage["steps"] < stage["first_step"] - 1 < extent[1]
    ]
    stages = [list(own) for _, own in itertools.groupby(rows, lambda row: row["stage"])]

    keys = {key for row in rows for key in row}

    def series(name: str, key: str, across_stages: bool = False) -> Series:
        """Breaks the line between stages, since a loss may mean something else in the next."""
        runs = [[(row["step"], row[key]) for row in own if key in row] for own in stages]
        is_sampled = key.startswith(("eval/", "indexer/"))
        joined = across_stages and is_sampled
        return Series(name, [[*itertools.chain(*runs)]] if joined else runs, is_sampled)

    def of_named_sets(key: str, across_stages: bool = False) -> list[Series]:
        pattern = f"eval/([^/]+)/{re.escape(key.removeprefix('eval/'))}"
        found = filter(None, (re.fullmatch(pattern, each) for each in sorted(keys)))
        return [series(match[1], match[0], across_stages) for match in found]

    terms = loss_terms(keys)
    lines = {
        f"Loss: {key[5:]}" if terms else "Loss": [
            series("training", key),
            series("held out", f"eval/{key}"),
            *of_named_sets(key),
        ]
        for key in terms or ["loss"]
    } | {title: [series("", key, True), *of_named_sets(key, True)] for key, title in CURVES.items()}
    return [Chart(title, "step", extent, own, bands, marks) for title, own in lines.items()]


def _hosts(report: ReportData) -> Chart:
    end = report.duration_s
    name, unit = [_UNITS[0], *(unit for unit in _UNITS if end > 3 * unit[1])][-1]
    changes = itertools.pairwise([*report.host_counts, (end, 0)])
    line = [(at / unit, count) for (start, count), (stop, _) in changes for at in (start, stop)]
    marks = [Interval(i["time"] / unit, i["time"] / unit, i["cause"]) for i in report.incidents]
    return Chart("Hosts at work", name, (0, end / unit), [Series("", [line])], (), marks, True)


def _memory(report: ReportData) -> dict[str, dict[str, float]]:
    """Returns the highest sample of each memory metric, by stage."""
    by_stage: dict[str, dict[str, float]] = {}
    for row in report.metrics:
        for title, key in _MEMORY.items():
            if value := row.get(f"memory/{key}_bytes"):
                highest = by_stage.setdefault(row["stage"], {})
                highest[title] = max(value, highest.get(title, 0))
    return by_stage


def _meshes(report: ReportData) -> list[tuple[list[str], str, dict[str, Any] | None]]:
    """Groups consecutive stages that have the same mesh, so that they share a picture."""
    groups = itertools.groupby(report.meshes, itemgetter("axes", "device_assignment"))
    return [([mesh["stage"] for mesh in meshes], axes, grid) for (axes, grid), meshes in groups]
