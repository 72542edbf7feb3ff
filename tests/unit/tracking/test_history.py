import json
import time
from pathlib import Path

import pytest

from shoal.tracking import events
from shoal.tracking.events import Measured, Stepped
from shoal.tracking.history import History, metric_rows
from shoal.tracking.journal import Entry, JournalWriter, read_journal
from shoal.tracking.report import report_data
from support.jobs import toy_job
from support.journals import journal, launched, steps


def test_a_launch_voids_the_steps_after_its_checkpoint():
    job = toy_job(Path("/"))
    entries = journal(launched(job), *steps(range(1, 6)), launched(job, 2, restore_step=3))
    assert [row["step"] for row in metric_rows(entries)] == [1, 2, 3]


def test_goodput_counts_each_step_once_and_no_time_between_launches():
    job = toy_job(Path("/"))
    entries = journal(launched(job), *steps(range(1, 4)), *steps(range(2, 4)))  # 7 s
    later = [
        Entry(9, 5000.0, launched(job, 2, restore_step=3)),
        Entry(10, 5003.0, events.Notice("")),
    ]
    assert History(entries + later).goodput == pytest.approx(3 / 10)


def test_metrics_hold_the_pass_that_counted(tmp_path):
    writer = JournalWriter(tmp_path, lambda: None)
    for step, loss in [(1, 9), (2, 8), (3, 7), (2, 6)]:
        writer.add(Stepped(step, "s", {"loss": loss}))
        if loss in (9, 8):
            writer.add(Measured(step, "s", {"eval/loss": -loss}))
    writer.flush()
    assert metric_rows(read_journal(tmp_path)) == [
        {"step": 1, "stage": "s", "loss": 9, "eval/loss": -9},
        {"step": 2, "stage": "s", "loss": 6},
    ]


def long_run(steps):
    """Step n takes n seconds."""
    history = History(journal(launched(toy_job(Path("/")))))
    for step in range(1, steps + 1):
        history.apply(
            Entry(0, 0, Stepped(step, "s", {"step_time_s": step, "loss": 1, "devices": 1}))
        )
        if step == 1010:
            history.apply(Entry(0, 0, events.Committed(1000, [1000])))
    return history


def test_a_history_does_not_grow_with_the_steps():
    assert len(json.dumps(long_run(40_000), default=vars)) < 120_000


@pytest.mark.parametrize("restored", [1000, 9000, 9999])
def test_going_back_to_a_checkpoint_or_a_recent_step_is_exact_and_is_compared(restored):
    history = long_run(10_000)
    again = Stepped(restored + 1, "s", {"step_time_s": 0.5, "loss": 2, "devices": 1})
    history.apply(Entry(0, 0, again))
    assert history.step_times.total_s == sum(range(restored + 1)) + 0.5
    assert history.replays.compared == 1


@pytest.mark.parametrize("skew_s", [-600, 600])
def test_the_next_launchs_clock_changes_neither_goodput_nor_the_reports_order(skew_s):
    job = toy_job(Path("/"))
    first = journal(launched(job), *steps(range(1, 4)))
    second = journal(launched(job, 2, restore_step=3), *steps(range(4, 7)))
    entries = first + [Entry(n + 5, at + skew_s, event) for n, at, event in second]
    assert History(entries).goodput == 6 / 8
    assert report_data(entries).duration_s >= 8


def test_setting_the_clock_during_a_launch_does_not_move_the_journals_times(tmp_path, monkeypatch):
    writer, now = JournalWriter(tmp_path, lambda: None), time.time()
    monkeypatch.setattr(time, "time", lambda: now + 7200)
    assert writer.add(events.Notice("")).time == pytest.approx(now, abs=3600)
