import math

import pytest
import yaml
from mlflow.artifacts import load_text

from shoal.tracking import events
from shoal.tracking.mlflow import uri
from shoal.tracking.mlflow.runs import MlflowRuns
from support.jobs import toy_job
from support.journals import ODD, journal, launched, steps
from support.mlflow_store import Tracked


def mirror(job, entries):
    runs = MlflowRuns(uri.tracking_uri(job))
    for entry in entries:
        runs.apply(entry)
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
