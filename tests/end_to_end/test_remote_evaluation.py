"""`shoal eval --address`, as a Ray task and as a Ray job."""

import json

import pytest

import shoal
from support.jobs import CONFORMANCE
from support.processes import shoal_command
from support.tiers import extended

pytestmark = pytest.mark.long
CASE = CONFORMANCE / "qwen3-moe"


@pytest.mark.parametrize("kind", [extended("address"), "url"])
def test_a_cluster_gives_this_machines_loss_and_its_errors(cluster_with_dashboard, kind):
    cluster = cluster_with_dashboard
    command = ["eval", "model", "tokens.npy", "--json", "--address", getattr(cluster, kind)]
    done = shoal_command(*command, "data.seq_len=16", env=cluster.env, cwd=CASE)
    here = shoal.evaluate(CASE / "model", {"tokens.npy": CASE / "tokens.npy"}, ["data.seq_len=16"])
    assert json.loads(done.stdout) == here

    refused = shoal_command(*command, "data.seq_len=9", env=cluster.env, cwd=CASE, check=False)
    assert refused.returncode == 2
    assert "set data.seq_len to 16" in refused.stderr
    assert "Traceback" not in refused.stderr
