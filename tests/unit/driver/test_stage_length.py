"""Stages that are given in epochs or tokens."""

import numpy as np
import pytest

import shoal
from shoal.data.examples import TokenExamples
from shoal.driver import resume
from shoal.driver.preflight import check_job
from shoal.tracking.events import Launched
from support.clicks import clicks_job
from support.jobs import moe_job, save, toy_job


@pytest.fixture
def job(tmp_path):
    """The rows of a.npy and b.npy, 30 and 10, are numbered. A batch has 4 rows of 20 tokens."""
    for name, rows in (("a", range(30)), ("b", range(30, 40))):
        np.save(tmp_path / name, np.repeat(np.array(rows)[:, None], 21, axis=1))

    def job(*stages, **changes):
        stages = [{"name": f"s{number}"} | stage for number, stage in enumerate(stages)]
        data = {"train": tmp_path / "a.npy"} | changes.pop("data", {})
        return moe_job(tmp_path, stages=stages, data=data, **changes)

    return job


@pytest.mark.parametrize(
    ("stage", "steps"),
    [
        ({"tokens": 2e9}, 25_000_000),
        ({"tokens": 81}, 2),
        ({"epochs": 2}, 15),
        ({"epochs": 1}, 8),
        ({"epochs": 0.1, "data": {"batch_size": 1}}, 3),
        ({"epochs": 1, "data": {"limit": 8}}, 2),
        ({"epochs": 1, "data": {"eval": 0.2}}, 6),
    ],
)
def test_a_length_is_rounded_up_to_steps_which_the_schedule_spans(job, stage, steps):
    checked = check_job(job(stage, {"steps": 1}))
    first, second = checked.specs
    assert (first.steps, first.optimizer.decay_steps, second.first_step) == (
        steps,
        steps,
        steps + 1,
    )
    assert checked.job.stages[0].steps == steps


def test_two_epochs_train_on_each_example_twice(job, tmp_path):
    mixture = [{"path": tmp_path / "a.npy", "weight": 3}, {"path": tmp_path / "b.npy"}]
    checked = check_job(job({"epochs": 2}, data={"train": mixture}))
    assert not (tmp_path / "run").exists()
    checked.prepare_data()
    [spec] = checked.specs
    indices = np.concatenate([spec.example_indices(n) for n in range(1, spec.last_step + 1)])
    assert np.bincount(TokenExamples(spec, "train")(indices)["inputs"][:, 0]).tolist() == [2] * 40


def test_the_embedding_trainer_counts_rows(tmp_path):
    stages = [{"name": "a", "epochs": 1.5}, {"name": "b", "tokens": 1000}]
    assert [spec.steps for spec in check_job(clicks_job(tmp_path, stages=stages)).specs] == [
        30,
        100,
    ]


def test_a_resume_may_add_epochs_and_keeps_the_schedule(job):
    first = check_job(job({"epochs": 2}))
    stages = [spec.model_dump(mode="json") for spec in first.specs]
    before = Launched(1, "id", first.job.model_dump(), first.model, first.weights, stages, 0)
    [spec] = resume.continued(check_job(job({"epochs": 4})), before, 10)[0].specs
    assert (spec.steps, spec.optimizer.decay_steps) == (30, 15)
    with pytest.raises(shoal.JobError, match=r"stages\.0\.steps was 10 and is now 8"):
        resume.continued(check_job(job({"epochs": 1})), before, 10)


def test_an_override_of_the_length_replaces_the_files(job):
    path = save(job({"epochs": 2}))
    [stage] = shoal.load_job(path, ["stages.s0.tokens=2e9"]).stages
    assert (stage.steps, stage.epochs, stage.tokens) == (None, None, 2_000_000_000)


def test_a_plan_counts_the_data_if_it_is_here(job, tmp_path):
    assert check_job(job({"epochs": 2}), with_data=False).specs[0].steps == 15
    (tmp_path / "a.npy").unlink()
    plan = shoal.plan(job({"epochs": 2}))
    assert any("stage s0 is planned as one step" in notice for notice in plan["notices"])


@pytest.mark.parametrize(
    ("stage", "changes", "message"),
    [
        ({}, {}, "stages.0.steps is missing: add it to the job, or epochs or tokens"),
        ({"steps": 1, "epochs": 2}, {}, "stages.0.epochs = 2.0: steps is given too; keep one"),
        ({"epochs": 0}, {}, "stages.0.epochs = 0: should be greater than 0"),
        ({"tokens": "2B"}, {}, "stages.0.tokens = '2B': should be a valid integer"),
        ({"tokens": 1e15}, {}, "stages.0.tokens = 1000000000000000 takes more than"),
        ({"epochs": 1}, {"skip_batches": [9, 10]}, "skip_batches .* at most the job's 8"),
        ({"epochs": 1}, {"data": {"train": "sample:random-tokens"}}, "cannot be counted"),
    ],
)
def test_a_length_that_cannot_be_used_is_refused(job, stage, changes, message):
    with pytest.raises(shoal.JobError, match=message):
        check_job(job(stage, **changes))


def test_a_trainer_that_makes_its_own_examples_takes_tokens_but_no_epochs(tmp_path):
    assert check_job(toy_job(tmp_path, stages=[{"name": "a", "tokens": 60}])).specs[0].steps == 10
    with pytest.raises(shoal.JobError, match="cannot be counted; give steps"):
        check_job(toy_job(tmp_path, stages=[{"name": "a", "epochs": 1}]))
