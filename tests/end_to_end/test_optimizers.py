"""Muon and an Optax transformation through a kill, a resize and a change of stage."""

import pytest

from support.gates import hold, kill_at
from support.jobs import moe_job, save
from support.processes import Running, metrics_of, shoal_command, training_values

pytestmark = pytest.mark.extended


@pytest.mark.promise(1)
@pytest.mark.parametrize("name", ["muon", "support.optimizers:factored"])
def test_a_kill_changes_no_bit_and_a_resize_only_rounding(tmp_path, cluster, name):
    def job(folder, **changes):
        masked = {"name": "attention", "steps": 3, "trainable_parameters_mask": ["layers.1.self_"]}
        settings = {
            "trainer": "support.gated_moe:GatedMoe",
            "model": {"num_hidden_layers": 2, "num_nextn_predict_layers": 1, "use_indexer": False},
            "optimizer": {"name": name, "qk_clip": 2},
            "objective": {"z_loss_weight": 1e-4},
            "cluster": {"slices": 2, "devices_per_host": 2},
            "mesh": {"expert": 2, "across_slices": "fsdp"},
            "checkpoint": {"every_steps": 3, "snapshot_every_steps": None},
            "stages": [{"name": "all", "steps": 6}, masked],
        }
        return moe_job(tmp_path / folder, **settings | changes)

    reference, killed = job("reference"), job("killed")
    shoal_command("run", save(reference), env=cluster.env)
    wanted = training_values(metrics_of(reference))
    assert name != "muon" or wanted[0]["qk_clip/heads"] > 0

    hold(killed, 5)
    with Running(killed, env=cluster.env) as running:
        kill_at(running, killed, 5, rank=1, committed=3)
        running.ends_with(0)
    assert training_values(metrics_of(killed)) == wanted

    origin = {"run": reference.run_dir, "step": 3}
    smaller = job("smaller", start_from=origin, cluster={"slices": 1, "devices_per_host": 2})
    shoal_command("run", save(smaller), env=cluster.env)
    found = [row["loss"] for row in metrics_of(smaller)]
    assert found == pytest.approx([row["loss"] for row in wanted[3:]], rel=1e-4)
