"""An MLflow server in trouble costs one warning, and no step waits for it."""

import pytest

from shoal.rundir.directory import RunDirectory
from shoal.tracking.journal import read_journal
from support.gates import await_hold, gate, hold
from support.jobs import save, toy_job
from support.mlflow_store import Relay, Tracked
from support.processes import Running, free_port, metrics_of, shoal_command

pytestmark = [pytest.mark.long, pytest.mark.promise(6)]


def points_of(job):
    return [(row["step"], row["loss"]) for row in metrics_of(job)]


def has_caught_up(job, tracking_server, steps):
    """The tag is the last thing that a round sends, so the outage before is over."""
    if Tracked.steps_so_far(job, tracking_server) != steps:
        return False
    sent = int(Tracked(job, tracking_server).parent.data.tags.get("shoal.journal_sent", 0))
    return not any(read_journal(RunDirectory(job.run_dir).journal, sent))


def test_points_reach_a_server_that_was_down_for_the_whole_run(tmp_path, cluster, tracking_server):
    job = toy_job(tmp_path, tracking={"uri": tracking_server})
    nobody = f"tracking.uri=http://127.0.0.1:{free_port()}"
    output = shoal_command("run", save(job), nobody, env=cluster.env).stdout
    assert output.count("warning") == output.count("cannot write to MLflow") == 1
    assert "the same command sends it" in output
    assert "warning" not in shoal_command("run", save(job), env=cluster.env).stdout
    assert Tracked(job, tracking_server).points("loss") == points_of(job)


@pytest.mark.extended
def test_training_goes_on_while_the_server_fails_in_each_way(tmp_path, cluster, tracking_server):
    troubles = {"403": "--allowed-hosts", "down": "closed connection", "silent": "timed out"}
    with Relay(tracking_server, "up") as relay:
        job = toy_job(tmp_path, tracking={"uri": relay.uri}, cluster={"hang_timeout_s": 600})
        hold(job, *range(3, 19, 3), 20)
        with Running(job, env=cluster.env) as running:
            for step, (trouble, warning) in zip((3, 9, 15), troubles.items(), strict=True):
                running.until(lambda _, n=step: has_caught_up(job, tracking_server, n - 1))
                relay.mode, relay.turned_away = trouble, 0
                gate(job, "hold", step).unlink()
                running.until(lambda _: relay.turned_away)
                gate(job, "hold", step + 3).unlink()  # these steps run while a call is failing
                await_hold(running, job, min(step + 6, 20))
                running.until(lambda _, text=warning: text in running.output)
                if trouble == "403":  # a second failure is no second warning
                    running.until(lambda _: relay.turned_away > 1)
                relay.mode = "up"
            gate(job, "hold", 20).unlink()
            assert running.ends_with(0)["incidents"] == []
    assert running.output.count("warning") == len(troubles)
    assert Tracked(job, tracking_server).points("loss") == points_of(job)
