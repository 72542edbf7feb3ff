from pathlib import Path

import pytest

from shoal.tracking import events
from shoal.tracking.events import Measured, Stepped
from shoal.tracking.history import History, metric_rows
from shoal.tracking.journal import Entry, JournalWriter, read_journal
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
