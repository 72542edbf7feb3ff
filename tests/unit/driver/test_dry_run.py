"""Tracing the user's code early refuses nothing that the workers could train."""

import os

import pytest

import shoal
from shoal.driver.dry_run import trace_user_code
from shoal.driver.preflight import check_job
from support.jobs import toy_job
from support.regression import RegressionStage


def test_examples_see_the_workers_variables_and_may_need_their_data(tmp_path, monkeypatch):
    seen, examples = [], RegressionStage.examples

    def reading(self, split, indices):
        seen.append(os.environ["DATA_ROOT"])
        return examples(self, split, indices)

    monkeypatch.setattr(RegressionStage, "examples", reading)
    trace_user_code(check_job(toy_job(tmp_path, cluster={"env": {"DATA_ROOT": "/a"}})), 0, True)
    assert (seen, "DATA_ROOT" in os.environ) == (["/a"], False)
    trace_user_code(check_job(toy_job(tmp_path)), 0, here=False)
    with pytest.raises(shoal.JobError, match=r"test_dry_run.py:\d+, in reading: KeyError"):
        trace_user_code(check_job(toy_job(tmp_path)), 0, here=True)
