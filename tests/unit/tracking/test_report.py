import itertools
import re
from pathlib import Path

from shoal.tracking import events
from shoal.tracking.journal import Entry
from shoal.tracking.report import Timeline, report_data
from shoal_dashboards.report import data
from shoal_dashboards.report.page import render
from support.jobs import toy_job
from support.journals import journal, launched, steps


def test_wall_time_is_split_by_activity_and_names_are_escaped():
    incident = events.Incident(1, "preemption", "<lost>", 3, 2, 0.0, {})
    report = report_data(
        journal(  # an event a second
            launched(toy_job(Path("/"))),
            events.HostsAssigned([{}, {}]),
            *steps(range(1, 4)),
            incident,
            *steps(range(2, 5)),
        )
    )
    assert sum(report.seconds.values()) == report.duration_s == 11
    assert (report.seconds[data.COUNTED], report.seconds[data.REPEATED]) == (4, 2)
    assert report.host_counts == [(0, 0), (1, 2)]
    assert report.incidents == [{"time": 6, "step": 3, "cause": "<lost>"}]
    page = render(report)
    assert "&lt;lost&gt;" in page
    assert "<lost>" not in page
    assert "<script>" not in page


def test_an_empty_journal_has_a_report():
    assert "No step has finished" in render(report_data([]))


def test_each_named_set_has_a_curve_of_its_own_colour():
    values = {"eval/code/loss": 1.0, "eval/prose/loss": 2.0, "eval/code/indexer/recall": 0.5}
    entries = journal(launched(toy_job(Path("/"))), *steps([1]), events.Measured(1, "one", values))
    keys = re.findall(r'class="key (\w+)">(\w+)<', render(report_data(entries)))
    assert keys == [
        ("first", "training"),
        ("second", "code"),
        ("third", "prose"),
        ("second", "code"),
    ]


def test_a_bounded_timeline_samples_the_whole_run_and_keeps_rare_evaluations():
    timeline = Timeline(max_rows=200)
    for step in range(1, 5001):
        timeline.apply(Entry(step, step, events.Stepped(step, "s", {"step_time_s": 1})))
        if step % 999 == 0:
            timeline.apply(Entry(step, step, events.Measured(step, "s", {"eval/loss": 1})))
    rows = timeline.report_data().metrics
    kept = [0, *(row["step"] for row in rows)]
    assert (len(rows) <= 200, kept[1], kept[-1]) == (True, 1, 5000)
    assert all(0 < b - a <= 256 for a, b in itertools.pairwise(kept))
    assert [row["step"] for row in rows if "eval/loss" in row] == [*range(999, 5000, 999)]
