import re
from pathlib import Path

from shoal.tracking import events
from shoal.tracking.report import report_data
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
