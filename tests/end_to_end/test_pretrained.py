"""Weights from layout to layout, from run to run, and out as a Hugging Face folder."""

import shutil

import ml_dtypes
import numpy as np
import pytest

import shoal
from support.hub_folders import assert_bit_identical, store, tensors_in
from support.jobs import CONFORMANCE, moe_job, save
from support.processes import metrics_of, shoal_command

pytestmark = pytest.mark.extended


def test_a_checkpoint_resumes_under_other_layouts(tmp_path, cluster):
    def train(job, *overrides):
        shoal_command("run", save(job), *overrides, env=cluster.env)
        return [row[key] for row in metrics_of(job) for key in ("loss", "grad_norm")]

    # A large eps, so that rounding does not grow. Two stages divide the two layers.
    settings = {"optimizer": {"eps": 0.01}, "stages": [{"name": "only", "steps": 4}]}
    wanted = train(moe_job(tmp_path / "plain", **settings))
    job = moe_job(tmp_path / "moved", cluster={"devices_per_host": 4}, **settings)
    train(job, "stages.0.steps=2", "mesh={pipeline: 2, tensor: 2}")
    folded = "{context: 2, tensor_transpose: 2, expert_axes: [fsdp, context]}"
    found = train(
        job, "cluster.hosts_per_slice=2", f"mesh={folded}", "mesh.use_ring_of_experts=true"
    )
    assert found == pytest.approx(wanted, rel=1e-4)


def test_a_small_step_of_the_bias_survives_bfloat16_export_and_import(tmp_path, cluster):
    def export_of_one_step(name, pretrained, rate):
        job = shoal.load_job(
            CONFORMANCE / "kimi-k2/job.yaml",
            {
                "run_dir": tmp_path / name,
                "model": {"pretrained": pretrained, "dtype": "bfloat16", "param_dtype": "bfloat16"},
                "stages.0": {
                    "steps": 1,
                    "optimizer": {"lr": 0},
                    "objective": {"router_bias_rate": rate},
                },
            },
        )
        output = shoal_command("run", save(job), env=cluster.env).stdout
        shoal_command("export", job.run_dir, tmp_path / f"{name}-export", "--dtype", "bfloat16")
        return output, tensors_in(tmp_path / f"{name}-export")

    folder = shutil.copytree(CONFORMANCE / "kimi-k2/model", tmp_path / "model")
    weights = {name: t.astype(ml_dtypes.bfloat16) for name, t in tensors_in(folder).items()}
    biases = [name for name in weights if name.endswith("correction_bias")]
    weights |= {name: np.ones(24, np.float32) for name in biases}
    store(folder, weights | {"model.layers.3.enorm.weight": np.ones(32, np.float32)})

    output, moved = export_of_one_step("first", folder, 1e-3)
    assert "multi-token-prediction" in output
    steps = np.float32(1) + np.float32([-1e-3, 0, 1e-3])
    assert steps[-1] == np.float32(1.001)
    assert {steps[0], steps[-1]} <= {value for name in biases for value in moved[name]} <= {*steps}
    assert_bit_identical(moved, weights | {name: moved[name].astype(np.float32) for name in biases})
    assert_bit_identical(export_of_one_step("second", tmp_path / "first-export", 0)[1], moved)
