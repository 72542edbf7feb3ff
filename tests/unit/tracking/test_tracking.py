import io
import math
import re
from pathlib import Path

import pytest
import rich.console
import yaml
from mlflow.artifacts import load_text

from shoal.tracking import events
from shoal.tracking.console import Console
from shoal.tracking.history import History, metric_rows
from shoal.tracking.journal import Entry
from shoal.tracking.mlflow import uri
from shoal.tracking.mlflow.runs import MlflowRuns
from support.jobs import toy_job
from support.mlflow_store import Tracked

ODD = "a[1]//b <script> [red]"


def launched(job, number=1, run_id="id", restore_step=0, model=None):
    stages = [
        {"name": "one", "first_step": 1, "steps": 3},
        {"name": ODD, "first_step": 4, "steps": 3},
    ]
    stored = uri.stored_job(job, "http://user:secret@server")
    return events.Launched(number, run_id, stored, model or {}, None, stages, restore_step)


def steps(numbers, loss=1.0):
    for step in numbers:
        stage = "one" if step <= 3 else ODD
        if step in (numbers[0], 4):
            yield events.StageStarted(stage, "data=1", 10, 5)
        yield events.Stepped(step, stage, {"loss": loss, "step_time_s": 1.0, "tokens_per_s": 5.0})


def journal(*happenings):
    return [Entry(number, 1000.0 + number, event) for number, event in enumerate(happenings, 1)]


def mirror(job, entries):
    runs = MlflowRuns(uri.tracking_uri(job))
    for entry in entries:
        runs.absorb(entry)
    runs.send(abandoned=True)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("store")


def test_a_restart_continues_the_same_runs_and_no_step_appears_twice(folder):
    job = toy_job(folder, tracking={"experiment": "restart"}, cluster={"slices": 2})
    smaller = toy_job(folder, tracking={"experiment": "restart"})
    first = [launched(job), *steps(range(1, 6))]
    mirror(job, journal(*first))
    statuses = {name: run.info.status for name, run in Tracked(job).stages.items()}
    assert statuses == {"one": "FINISHED", ODD: "KILLED"}

    again = [launched(smaller, 2, restore_step=3), *steps(range(4, 7), loss=2.0)]
    whole = journal(*first, *again, events.StateChanged("finished"))
    mirror(job, whole)
    tracked = Tracked(job)
    tracked.client.delete_tag(tracked.parent.info.run_id, "shoal.journal_sent")
    mirror(job, whole)  # as after dying between the points and the note that they were sent

    tracked = Tracked(job)
    assert tracked.points("loss") == [(1, 1), (2, 1), (3, 1), (4, 1), (5, 1), (6, 2)]
    assert tracked.points("loss", ODD) == [(4, 1), (5, 1), (6, 2)]
    assert tracked.parent.info.status == "FINISHED"
    assert tracked.parent.data.params["cluster.slices.max"] == "2"
    assert tracked.parent.data.tags["latest.cluster.slices.max"] == "1"


def test_mlflows_limits_lose_nothing_and_no_password_is_stored(folder):
    model = {f"key[{n}]": n for n in range(150)} | {"long": "x" * 7000}
    job = toy_job(folder, tracking={"experiment": "limits"}, model=model)
    mirror(job, journal(launched(job, model=model), *steps(range(1, 3), loss=math.nan)))
    tracked = Tracked(job)
    assert tracked.parent.data.params["model.key_149_"] == "149"
    text = load_text(f"{tracked.parent.info.artifact_uri}/launch-1/job.yaml")
    assert yaml.safe_load(text)["model"] == model
    assert "secret" not in text + str(tracked.parent.data)
    assert [step for step, value in tracked.points("loss") if math.isnan(value)] == [1, 2]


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


@pytest.mark.parametrize("terminal", [False, True])
def test_the_console_has_a_bar_only_in_a_terminal_and_shows_names_as_text(terminal, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    output = rich.console.Console(file=io.StringIO(), force_terminal=terminal, width=150)
    with Console(output) as console:
        for entry in journal(launched(toy_job(Path("/"))), *steps(range(1, 6), loss=1.25)):
            console.show(entry)
    shown = output.file.getvalue()
    assert f"Stage {ODD}: training 5 of 10 parameters" in shown
    assert "step 3/6  loss 1.2500  5 tokens/s  0:00:03 left" in shown
    assert ("\x1b" in shown) == terminal
    assert bool(re.search(r"━.*5/6.*loss 1\.2500.*0:00:01 left", shown)) == terminal
