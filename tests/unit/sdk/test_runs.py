import json

import pytest

import shoal
from shoal.rundir import lease
from shoal.rundir.directory import RunDirectory


def test_a_run_is_starting_until_its_first_coordinator_has_come_and_gone(tmp_path):
    directory = RunDirectory(tmp_path)
    directory.create()
    assert shoal.Run(tmp_path).status()["state"] == "starting"
    with lease.hold(directory.lease, 1):
        assert shoal.Run(tmp_path).status()["state"] == "starting"
    assert shoal.Run(tmp_path).status()["state"] == "stopped"


def test_a_newer_format_or_no_run_at_all_is_named(tmp_path):
    with pytest.raises(shoal.JobError, match="holds no Shoal run"):
        shoal.Run(tmp_path).status()
    (tmp_path / "shoal-run.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(shoal.JobError, match=r"format 99.* upgrade Shoal"):
        shoal.Run(tmp_path).metrics()
