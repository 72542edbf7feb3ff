"""Fills the report's template."""

import itertools
from datetime import UTC, datetime, timedelta
from typing import Any

import jinja2

from shoal_dashboards.report import charts
from shoal_dashboards.report.charts import Chart, Series, Span
from shoal_dashboards.report.story import ACTIVITIES, Story
from shoal_dashboards.units import format_bytes

_CURVES = {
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


def render(story: Story, status: dict[str, Any]) -> str:
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.filters |= {
        "bytes": format_bytes,
        "duration": _duration,
        "number": _number,
    }
    return pages.get_template("page.html").render(
        story=story,
        status=status,
        as_of=datetime.fromtimestamp(story.history.latest_time, UTC),
        frame=charts,
        curves=[chart for chart in _curves(story) if chart.series],
        hosts=_hosts(story),
        activities=ACTIVITIES,
        memory=_memory(story),
        meshes=_meshes(story),
    )


def _curves(story: Story) -> list[Chart]:
    launch, rows = story.history.launch, story.rows
    if not (launch and rows):
        return []
    extent = (
        rows[0]["step"] - 1,
        max(rows[-1]["step"], *(i.step for i in story.history.incidents), 0),
    )
    bands = [
        Span(stage["first_step"] - 1, stage["first_step"] - 1 + stage["steps"], stage["name"])
        for stage in launch.stages
        if extent[0] - stage["steps"] < stage["first_step"] - 1 < extent[1]
    ]
    marks = [Span(i.step, i.step, i.cause) for i in story.history.incidents]
    stages = [list(own) for _, own in itertools.groupby(rows, lambda row: row["stage"])]

    def series(name: str, key: str) -> Series:
        """A loss may mean something else in the next stage, so the line breaks there."""
        runs = [[(row["step"], row[key]) for row in own if key in row] for own in stages]
        is_sampled = key.startswith(("eval/", "indexer/"))
        return Series(
            name, [[*itertools.chain(*runs)]] if key in _CURVES and is_sampled else runs, is_sampled
        )

    terms = sorted({key for row in rows for key in row if key.startswith("loss/")})[::-1]
    lines = {
        f"Loss: {key[5:]}" if terms else "Loss": [
            series("training", key),
            series("held out", f"eval/{key}"),
        ]
        for key in terms or ["loss"]
    } | {title: [series("", key)] for key, title in _CURVES.items()}
    return [Chart(title, "step", extent, own, bands, marks) for title, own in lines.items()]


def _hosts(story: Story) -> Chart:
    end = story.history.latest_time - story.began
    name, unit = [_UNITS[0], *(unit for unit in _UNITS if end > 3 * unit[1])][-1]
    changes = itertools.pairwise([*story.hosts, (end, 0)])
    line = [(at / unit, count) for (start, count), (stop, _) in changes for at in (start, stop)]
    times = (story.incident_times[i.number] / unit for i in story.history.incidents)
    marks = [Span(at, at, i.cause) for at, i in zip(times, story.history.incidents, strict=True)]
    return Chart("Hosts at work", name, (0, end / unit), [Series("", [line])], (), marks, True)


def _memory(story: Story) -> dict[str, dict[str, float]]:
    """By stage: the highest sample of each figure."""
    found: dict[str, dict[str, float]] = {}
    for row in story.rows:
        for title, key in _MEMORY.items():
            if value := row.get(f"memory/{key}_bytes"):
                own = found.setdefault(row["stage"], {})
                own[title] = max(value, own.get(title, 0))
    return found


def _meshes(story: Story) -> list[tuple[list[str], str, dict[str, Any] | None]]:
    """Stages that follow each other on one mesh share a picture."""
    alike = itertools.groupby(story.stages.values(), lambda stage: (stage.mesh, stage.geography))
    return [([stage.stage for stage in stages], *mesh) for mesh, stages in alike]


def _duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 100 else str(timedelta(seconds=round(seconds)))


def _number(value: float) -> str:
    for suffix, unit in (("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if 1e12 > abs(value) >= max(unit, 1e4):
            return f"{value / unit:.4g}{suffix}"
    return f"{value:.4g}"
