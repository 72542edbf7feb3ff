"""The time and cost in `shoal plan`, and its `--search`."""

import json
import shlex

import pytest

import shoal
from support.jobs import moe_job, save, toy_job
from support.processes import shoal_command

# Llama 3 8B, as in the config.json that Meta publishes.
LLAMA = {
    "model_type": "llama",
    "dtype": "bfloat16",
    "vocab_size": 128_256,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": False,
}
PARAMETERS, EMBEDDING = 8.03e9, 128_256 * 4096


def llama(batch_size=8, **settings):
    data = {"train": "sample:random-tokens", "seq_len": 4096, "batch_size": batch_size}
    stages = [{"name": "only", "steps": 1000, "optimizer": {"lr": 1e-4}}]
    return shoal.Job(name="llama", trainer="lm", model=LLAMA, data=data, stages=stages, **settings)


def planned(job, target):
    return shoal.plan(job, target, compile=False)["stages"][0]


def test_time_and_cost_follow_from_six_flops_a_parameter_and_token():
    stage = planned(llama(), "h100-8")
    # PaLM's count (arXiv:2204.02311, appendix B), with causal attention's half.
    flops = 4096 * (6 * (PARAMETERS - EMBEDDING) + 6 * 32 * 4096 * 4096)
    seconds = stage["step_time_s"]
    assert stage["mfu"] == pytest.approx(flops / 989e12 / seconds, rel=0.01)
    assert 0.3 < stage["mfu"] < 0.8
    assert stage["tokens"] == 1000 * 8 * 4096
    assert stage["days"] == pytest.approx(1000 * seconds / 86_400)
    assert stage["device_hours"] == pytest.approx(8 * 1000 * seconds / 3600)
    assert sum(stage["step_time_parts_s"].values()) == pytest.approx(seconds)


@pytest.mark.parametrize(
    ("mesh", "target", "part", "seconds_a_parameter"),
    [
        # ZeRO's volumes (arXiv:1910.02054, section 7), over NVLink and then InfiniBand.
        ({"data": 8, "fsdp": 1}, "h100-8", "gradients", 2 * 4 * 7 / 8 / 450e9),
        ({}, "h100-8", "gradients", 4 * 7 / 8 / 450e9),
        ({}, "h100-8", "weights", 2 * 2 * 7 / 8 / 450e9),
        ({}, "h100-32", "gradients", 4 * (7 / 8 / 450e9 + 3 / 32 / 50e9)),
        ({"data": 4}, "h100-32", "gradients", 4 * (7 / 8 / 450e9 + 2 * 3 / 32 / 50e9)),
    ],
)
def test_communication_takes_the_link_that_its_devices_share(
    mesh, target, part, seconds_a_parameter
):
    parts = planned(llama(mesh=mesh), target)["step_time_parts_s"]
    # The embedding and the head, an eighth of the model, are gathered only once.
    assert parts[f"sending {part}"] == pytest.approx(PARAMETERS * seconds_a_parameter, rel=0.07)


def test_remat_and_offloading_cost_time():
    modes = ("minimal", "balanced", "aggressive", "maximum")
    times = [planned(llama(memory={"mode": mode}), "h100-8")["step_time_s"] for mode in modes]
    assert times == sorted(set(times))


def test_an_unknown_device_has_no_time_until_its_rate_is_given(tmp_path):
    plan = shoal.plan(moe_job(tmp_path))
    assert [plan["stages"][0][key] for key in ("step_time_s", "mfu", "days")] == [None] * 3
    assert "cluster.device_tflops" in plan["assumptions"][0]
    assert shoal.plan(moe_job(tmp_path, cluster={"device_tflops": 0.1}))["stages"][0]["days"] > 0
    with pytest.raises(shoal.JobError, match="--search needs --target"):
        shoal.plan(moe_job(tmp_path), search=True)
    with pytest.raises(shoal.JobError, match="count their FLOPs"):
        shoal.plan(toy_job(tmp_path), "h100-1", search=True)


@pytest.mark.long
@pytest.mark.parametrize("mesh", [{"data": 16, "fsdp": 1}, {"tensor": 3}])
def test_the_search_leaves_a_bad_mesh_and_its_overrides_give_what_it_promised(tmp_path, mesh):
    path = save(llama(batch_size=128, mesh=mesh, run_dir=str(tmp_path / "run")))
    shown = shoal_command("plan", path, "--target", "h100-16", "--search").stdout
    overrides = shlex.split(next(line for line in shown.splitlines() if "stages.0.mesh" in line))
    done = shoal_command("plan", path, *overrides, "--target", "h100-16", "--search", "--json")
    [stage] = json.loads(done.stdout)["stages"]
    assert stage["fits"]
    times = [found["step_time_s"] for found in stage["search"]]
    assert times == sorted(set(times))
    assert times[0] == pytest.approx(stage["step_time_s"])
    default = llama(batch_size=128, memory={"mode": "balanced"})
    assert times[0] <= planned(default, "h100-16")["step_time_s"]
