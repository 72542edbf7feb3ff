import pytest

import shoal
from shoal.driver import resume
from shoal.driver.notices import advise
from shoal.driver.preflight import check_job
from shoal.tracking.events import Launched

JOB = """\
trainer: support.trainers:Toy
optimizer: {lr: 0.1, schedule: cosine}
stages: [{name: a, steps: 10}, {name: b, steps: 10}, {name: c, steps: 10}]
"""


@pytest.fixture
def continued(tmp_path):
    (tmp_path / "job.yaml").write_text(JOB)
    first = check_job(shoal.load_job(tmp_path / "job.yaml"))
    stages = [spec.model_dump(mode="json") for spec in first.specs]
    before = Launched(1, "id", first.job.model_dump(), first.model, first.weights, stages, 0)

    def continued(step, *overrides):
        job = shoal.load_job(tmp_path / "job.yaml", overrides)
        return resume.continued(check_job(job), before, step)

    return continued


@pytest.mark.parametrize(
    ("step", "override", "named"),
    [
        (15, "seed=1", "seed was 0 and is now 1"),
        (15, "model.width=8", "model.width was 4 and is now 8"),
        (15, "data.batch_size=2", "stages.0.data.batch_size was 16 and is now 2"),
        (15, "data.train=other.txt", "stages.0.data.train"),
        (15, "data.eval=0.1", "stages.0.data.eval was None and is now 0.1"),
        (15, "stages.0.steps=11", "stages.0.steps was 10 and is now 11"),
        (15, "stages.0.optimizer.lr=1", "stages.0.optimizer.lr was 0.1 and is now 1"),
        (10, "stages.0.optimizer.lr=1", "stages.0.optimizer.lr was 0.1 and is now 1"),
        (15, "stages.1.steps=4", "stages.1.steps was 5 and is now 4"),
        (15, "stages.1.optimizer.moment_dtype=bfloat16", "stages.1.optimizer.moment_dtype"),
        (15, "stages.1.trainable_parameters_mask=w", "stages.1.trainable_parameters_mask"),
        (15, "stages=[{name: a, steps: 10}]", "stages.1 was 'b' and is now None"),
    ],
)
def test_a_change_to_the_past_is_refused_by_name(continued, step, override, named):
    with pytest.raises(shoal.JobError) as caught:
        continued(step, override)
    assert named in str(caught.value)


def test_other_machines_and_other_futures_are_accepted(continued):
    checked, notes = continued(
        15,
        *(
            "cluster.slices=3",
            "cluster.devices_per_host=2",
            "mesh.data=2",
            "data.microbatch_size=1",
        ),
        *("checkpoint.every_steps=1", "tracking.experiment=other", "stages.2.data.batch_size=1"),
    )
    assert notes == []
    assert checked.specs[2].data.batch_size == 1


def test_a_new_learning_rate_for_the_current_stage_is_recorded(continued):
    _, notes = continued(15, "stages.1.optimizer.lr=0.01")
    assert notes == ["stages.1.optimizer.lr changes from 0.1 to 0.01 after step 15"]


@pytest.mark.parametrize("step", [15, 20])
def test_extending_a_stage_keeps_its_schedule_unless_it_has_not_begun(continued, step):
    checked, _ = continued(step, "stages.1.steps=50", "stages.2.steps=70")
    assert [spec.optimizer.decay_steps for spec in checked.specs] == [10, 10, 70]


@pytest.mark.parametrize(
    ("override", "warning"),
    [
        ("stages.1.steps=50", "stage b is 0 after its first 10 steps"),
        ("stages.2.optimizer.warmup_steps=11", "10 steps never reach its learning rate"),
        ("stages.2.data.eval=0.1", "stage b trains on data that stage c holds out"),
        ("stages.2.optimizer={schedule: constant, final_lr_fraction: 0.1}", "has no effect"),
    ],
)
def test_settings_that_are_probably_not_meant_get_a_warning(continued, override, warning):
    assert list(advise(continued(15)[0].specs, 15)) == []
    [given] = advise(continued(15, override)[0].specs, 15)
    assert warning in given
