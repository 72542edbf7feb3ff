"""A short run of the soak benchmark, which judges the losses and what is left behind itself."""

import shutil
import subprocess
import sys

import pytest

from support.jobs import ROOT
from support.processes import NO_TRACKING, PATIENCE_S
from support.tiers import extended, long

QUICK = [
    *("kill_a_worker_during_recovery", "crash_a_worker", "give_notice", "damage_snapshots"),
    *("partition_briefly", "kill_a_worker_on_a_full_disk", "kill_a_host_actor"),
]


@pytest.mark.promise(1)
@pytest.mark.promise(9)
@pytest.mark.parametrize(
    "faults", [long(["--only", *QUICK], id="quick"), extended(["--faults", "29"], id="every kind")]
)
def test_seeded_faults_change_no_loss_and_leave_nothing_behind(faults, monkeypatch):
    if not (shutil.which("ip") or shutil.which("ip", path="/usr/sbin:/sbin")):
        pytest.skip("the soak was not run, since its partitions need iproute2")
    monkeypatch.setenv(*next(iter(NO_TRACKING.items())))
    monkeypatch.delenv("JAX_NUM_CPU_DEVICES")
    command = [sys.executable, ROOT / "benchmarks/soak.py", *faults]
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_S, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "('peer', " in done.stdout
    assert "Left behind: nothing" in done.stdout
