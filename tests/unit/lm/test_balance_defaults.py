"""A new run balances its experts as its family does, and an older run goes on as it began."""

import pytest

import shoal
from shoal.driver.preflight import check_job
from shoal.driver.resume import StartingPoint, continued
from shoal.driver.run_defaults import with_earlier_defaults
from shoal_trainers.lm.trainer import LmTrainer
from support.jobs import WARMUP, moe_job
from support.journals import launched

QWEN = {"model_type": "qwen3_moe"}


def weight(job):
    return check_job(job).specs[0].objective["balance_loss_weight"]


@pytest.mark.parametrize(
    ("changes", "wanted"),
    [
        ({}, 1e-4),
        ({"model": QWEN}, 1e-3),
        ({"model": QWEN | {"router_aux_loss_coef": 0.02}}, 0.02),
        ({"model": QWEN, "objective": {"balance_loss_weight": 0}}, 0),
        ({"model": QWEN | {"lora": {}}}, 0),
        (WARMUP, 0),
    ],
    ids=str,
)
def test_the_default(tmp_path, changes, wanted):
    assert weight(moe_job(tmp_path, **changes)) == wanted


def test_a_run_that_began_without_the_loss_or_mtp_keeps_to_that_unless_the_job_says(tmp_path):
    before = launched(job := moe_job(tmp_path, model=QWEN))
    kept = with_earlier_defaults(job, LmTrainer, before)
    assert (weight(kept), kept.model["num_nextn_predict_layers"]) == (0, 0)
    asking = moe_job(tmp_path, model=QWEN, objective={"balance_loss_weight": 0.5})
    assert weight(with_earlier_defaults(asking, LmTrainer, before)) == 0.5


def test_a_run_from_before_mtp_cannot_gain_modules_that_its_checkpoints_lack(tmp_path):
    before = StartingPoint(check_job(moe_job(tmp_path)), "id", (), []).launched(1, "http://server")
    del before.model["num_nextn_predict_layers"]
    with_mtp = check_job(moe_job(tmp_path, model={"num_nextn_predict_layers": 1}))
    with pytest.raises(shoal.JobError, match="num_nextn_predict_layers was 0 and is now 1"):
        continued(with_mtp, before, 2)
