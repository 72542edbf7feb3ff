"""T2: an MLflow server in trouble costs one warning, and no step waits for it."""

import pytest

from support.gates import await_hold, gate, hold
from support.jobs import save, toy_job
from support.mlflow_store import Relay, Tracked
from support.processes import Running, free_port, metrics_of, shoal_command

pytestmark = pytest.mark.long


def points_of(job):
    return [(row["step"], row["loss"]) for row in metrics_of(job)]


def test_t2_points_reach_a_server_that_was_down_for_the_whole_run(tmp_path, cluster, mlflow):
    job = toy_job(tmp_path)
    nobody = f"tracking.uri=http://127.0.0.1:{free_port()}"
    output = shoal_command("run", save(job), nobody, env=cluster.env).stdout
    assert output.count("warning") == output.count("cannot write to MLflow") == 1
    assert "the same command sends it" in output
    assert "warning" not in shoal_command("run", save(job), env=cluster.env).stdout
    assert Tracked(job, mlflow).points("loss") == points_of(job)


@pytest.mark.parametrize(
    ("trouble", "warning"),
    [("down", "Connection aborted"), ("silent", "timed out"), ("403", "--allowed-hosts")],
)
def test_t2_training_goes_on_while_the_server_fails(tmp_path, cluster, mlflow, trouble, warning):
    with Relay(mlflow, "up") as relay:
        job = toy_job(tmp_path, tracking={"uri": relay.uri})
        hold(job, 6, 12, 18)
        with Running(job, env=cluster.env) as running:
            running.until(lambda _: Tracked.steps_so_far(job, mlflow) == 5)
            relay.mode = trouble
            gate(job, "hold", 6).unlink()
            running.until(lambda _: relay.turned_away)
            gate(job, "hold", 12).unlink()
            await_hold(running, job, 18)
            running.until(lambda _: warning in running.output and relay.turned_away > 1)
            relay.mode = "up"
            gate(job, "hold", 18).unlink()
            assert running.ends_with(0)["incidents"] == []
    assert running.output.count("warning") == 1
    assert Tracked(job, mlflow).points("loss") == points_of(job)
