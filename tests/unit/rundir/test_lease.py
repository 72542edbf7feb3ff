import os
import subprocess
import sys
import time

import pytest

import shoal
from shoal.errors import LeaseLost
from shoal.rundir import lease
from shoal.storage import json_files
from shoal.tracking.events import Notice
from shoal.tracking.journal import JournalWriter
from support.journals import notices


def test_a_live_lease_refuses_and_a_released_one_does_not(tmp_path):
    with lease.hold(tmp_path, lease.wait_until_free(tmp_path)):
        with pytest.raises(shoal.JobError, match=f"live coordinator .process {os.getpid()}"):
            lease.wait_until_free(tmp_path)
        with pytest.raises(shoal.JobError, match="live coordinator"), lease.hold(tmp_path, 1):
            pass
    assert lease.wait_until_free(tmp_path) == 2


def test_a_holder_that_died_here_is_replaced_at_once(tmp_path):
    program = "import os, pathlib, shoal.rundir.lease as l\nwith l.hold(pathlib.Path(), 1)"
    subprocess.run([sys.executable, "-c", program + ": os._exit(0)"], cwd=tmp_path, check=True)
    assert not lease.is_held(tmp_path, 1)


def test_a_holder_elsewhere_is_replaced_when_its_lease_expires(tmp_path):
    json_files.write(
        path := tmp_path / "000001.json", {"machine": ["far", ""], "pid": 1, "born": 0}
    )
    assert lease.is_held(tmp_path, 1)
    os.utime(path, (0, time.time() - lease.EXPIRE_S + 0.5))
    assert lease.wait_until_free(tmp_path) == 2


def test_a_holder_that_was_replaced_writes_nothing_more(tmp_path):
    with lease.hold(tmp_path / "lease", 1) as first, lease.hold(tmp_path / "lease", 2):
        writer = JournalWriter(tmp_path / "journal", first.check)
        writer.add(Notice("late"))
        with pytest.raises(LeaseLost):
            writer.flush()
    assert notices(tmp_path / "journal") == []


def test_only_the_newest_generation_of_workers_may_save(tmp_path):
    with lease.hold(tmp_path, 1) as held:
        held.fence(1), held.check_generation(1), held.fence(2)
        with pytest.raises(LeaseLost):
            held.check_generation(1)
    assert lease.wait_until_free(tmp_path) == 2
