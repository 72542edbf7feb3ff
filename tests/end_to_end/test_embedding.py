"""The embedding trainer through the real command."""

import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import shoal
from shoal.checkpoint.reader import StoredRun
from support.clicks import clicks_job
from support.gates import gate, hold
from support.jobs import ROOT
from support.processes import Running, metrics_of, shoal_command, training_values

STAGES = [{"name": "first", "steps": 8}, {"name": "second", "steps": 6}]
pytestmark = pytest.mark.long


def staged(folder, **changes):
    settings = {
        "trainer": "support.gated_embedding:GatedEmbedding",
        "model": {"table_optimizer": "rowwise_adam"},
        "data": {"eval": 0.2, "eval_every_steps": 4},
        "cluster": {"slices": 2},
        "checkpoint": {"every_steps": 4, "keep": 9},
        "stages": STAGES,
    }
    return clicks_job(folder, **settings | changes)


def trained(job, cluster):
    with Running(job, env=cluster.env) as running:
        running.ends_with(0)
    return job


def stored(job, step, part="model"):
    run = StoredRun.at("run_dir", Path(job.run_dir, "checkpoints", str(step)))
    return {path: array.read() for path, array in run.model().arrays(part).items()}


@pytest.fixture(scope="module")
def reference(cluster, tmp_path_factory):
    return trained(staged(tmp_path_factory.mktemp("clicks")), cluster)


@pytest.mark.promise(1)
def test_kills_with_the_pipeline_full_change_no_bit(tmp_path, cluster, reference):
    job, kills = staged(tmp_path), {7: 4, 11: 8}  # a batch that is awaited: the step restored
    hold(job, *kills)
    with Running(job, env=cluster.env) as running:
        for number, (batch, step) in enumerate(kills.items()):
            held = gate(job, "held", batch)
            status = running.until(lambda now: held.exists() and now["committed_step"] == step)  # noqa: B023
            os.kill(status["hosts"][number]["pid"], signal.SIGKILL)
            running.until(lambda now: len(now["incidents"]) > number)  # noqa: B023
            gate(job, "hold", batch).unlink()
        running.ends_with(0)
    assert stored(job, 4, "carry")["pipeline.embed.gradients.values.feature_0"].any()
    assert training_values(metrics_of(job)) == training_values(metrics_of(reference))
    for part in ("model", "carry"):
        np.testing.assert_equal(stored(job, 14, part), stored(reference, 14, part))
    # One update is pending at each. The change of stage ran twice, and applied one.
    assert [stored(job, step)["embed.tables.users.steps"] for step in (8, 12, 14)] == [7, 11, 13]


@pytest.mark.extended
def test_one_host_goes_on_from_two_to_rounding(tmp_path, cluster, reference):
    start = {"run": reference.run_dir, "step": 4}
    job = trained(staged(tmp_path, cluster={"slices": 1}, start_from=start), cluster)
    rows, expected = (training_values(metrics_of(j))[-10:] for j in (job, reference))
    for row, other in zip(rows, expected, strict=True):
        assert row.pop("stage") == other.pop("stage")
        assert row == pytest.approx(other | {"devices": 1}, rel=1e-4)


@pytest.mark.extended
def test_an_export_has_the_pending_update(tmp_path, cluster, reference):
    shutil.copytree(Path(reference.run_dir).parent, tmp_path, dirs_exist_ok=True)
    frozen = {"name": "third", "steps": 1, "trainable_parameters_mask": ["dense"]}
    drained = stored(trained(staged(tmp_path, stages=[*STAGES, frozen]), cluster), 15)
    shoal_command("export", reference.run_dir, tmp_path / "out")
    exported = safetensors.numpy.load_file(tmp_path / "out/model.safetensors")
    for name, rows in (("users", 30), ("items", 50)):
        path = f"embed.tables.{name}.weight"
        np.testing.assert_allclose(exported[path], drained[path][:rows], atol=1e-6)
        assert not np.allclose(exported[path], stored(reference, 14)[path][:rows])
    np.testing.assert_equal(exported["dense.0.kernel"], stored(reference, 14)["dense.0.kernel"])


@pytest.mark.extended
def test_the_shakespeare_example_memorises_its_windows(tmp_path, cluster):
    settings = {"data.train": "sample:python-stdlib", "run_dir": tmp_path / "run"}
    job = shoal.load_job(ROOT / "configs/embedding-shakespeare.yaml", settings)
    losses = [row["loss"] for row in metrics_of(trained(job, cluster))]
    assert len(losses) == 1000
    assert losses[0] == pytest.approx(7.6, abs=0.1)
    assert losses[-1] <= 0.31
