"""The losses and gradient norms that PyTorch gets, through the real command.

tests/unit/test_conformance.py has every case, in one process.
"""

import pytest

import shoal
from support.conformance import assert_conforms
from support.jobs import CONFORMANCE
from support.mlflow_store import Tracked
from support.processes import at_default_optimisation, metrics_of, shoal_command

pytestmark = pytest.mark.long
TWO_HOSTS = (
    "cluster.hosts_per_slice=2 cluster.devices_per_host=2 "
    "mesh.context=2 mesh.expert_axes=[fsdp,context]"
)


def conform(case, run_dir, overrides="", env=None):
    overrides = [f"run_dir={run_dir}", *overrides.split()]
    shoal_command("run", CONFORMANCE / case / "job.yaml", *overrides, env=env)
    job = shoal.load_job(CONFORMANCE / case / "job.yaml", overrides)
    assert_conforms(case, metrics_of(job))
    assert shoal.Run(job.run_dir).status()["incidents"] == []
    return job


def test_deepseek_v32_fully_optimised_with_its_trace_utilisation_and_memory_by_stage(tmp_path):
    as_for_a_user = at_default_optimisation(tmp_path / "cache")
    job = conform("deepseek-v32", tmp_path / "run", "tracking.trace_steps=[2,3]", as_for_a_user)
    traces = sorted((tmp_path / "run/logs/traces").glob("*/plugins/profile/*/*.xplane.pb"))
    assert [trace.parents[3].name for trace in traces] == ["step-2-rank-0", "step-3-rank-0"]
    assert all(b"jit_step" in trace.read_bytes() for trace in traces)
    rows = metrics_of(job)
    warm_up, _, sparse, _ = (row["flops_per_s"] * row["step_time_s"] for row in rows)
    assert 0.3 * sparse < warm_up < sparse
    assert all(0 < row["mfu"] < 1 for row in rows)

    stages = Tracked(job).stages
    indexer, everything, router_biases, counters = 53_856, 146_416, 32, 8
    for name, trained in {"indexer-warmup": indexer, "sparse": everything - router_biases}.items():
        memory = stages[name].data.metrics
        assert stages[name].data.params["trainable_parameters"] == str(trained)
        assert memory["memory/optimizer_state_bytes"] == 2 * 4 * trained + counters
        assert memory["memory/parameters_bytes"] == 4 * everything
        state = memory["memory/parameters_bytes"] + memory["memory/optimizer_state_bytes"]
        assert memory["memory/planned_state_bytes"] == state
        assert state <= memory["memory/active_bytes"] < 1.05 * state
        assert 0 < memory["memory/compiled_temporaries_bytes"] < memory["memory/host_rss_bytes"]
        assert memory["memory/host_rss_bytes"] <= 1.01 * memory["memory/peak_bytes"]


def test_qwen3_moe_with_tensor_parallelism_across_two_hosts(tmp_path, cluster):
    overrides = "cluster.hosts_per_slice=2 mesh.tensor=2"
    conform("qwen3-moe-options", tmp_path / "run", overrides, cluster.env)


@pytest.mark.extended
@pytest.mark.parametrize(
    ("case", "overrides"),
    [
        ("deepseek-v32", f"{TWO_HOSTS} memory.mode=maximum"),
        ("deepseek-v32-mixed", "cluster.devices_per_host=2 mesh.pipeline=2 memory.mode=balanced"),
        ("deepseek-v3-options", "memory.mode=aggressive data.microbatch_size=2"),
    ],
)
def test_other_layouts_and_models(tmp_path, cluster, case, overrides):
    conform(case, tmp_path / "run", overrides, cluster.env)
