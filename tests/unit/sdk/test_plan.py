"""`shoal plan`, by estimate. tests/unit/lm/test_memory.py has the compiler's side."""

import json

import jax
import pytest

import shoal
from shoal.driver.admission import sizes_too_small
from shoal.driver.launch import Launch
from shoal.driver.preflight import check_job
from shoal.parallel.memory_spaces import shard_bytes
from shoal.planning.hardware import GIB, target_cluster
from support.in_process import programs_of
from support.jobs import ROOT, WARMUP, moe_job, save, toy_job
from support.processes import shoal_command

QWEN = ROOT / "configs/qwen3-30b-a3b.yaml"


@pytest.mark.parametrize(
    ("config", "overrides", "total", "active"),
    [
        ("deepseek-v3.2-671b", {}, 671e9, 37e9),
        ("kimi-k2-1t", {}, 1.03e12, 32e9),
        ("qwen3-30b-a3b", {"data.train": "not/here/*.txt"}, 30.5e9, 3.3e9),
    ],
)
def test_the_real_configs_have_their_published_sizes(config, overrides, total, active):
    plan = shoal.plan(shoal.load_job(ROOT / f"configs/{config}.yaml", overrides))
    assert (plan["method"], plan["fits"]) == ("estimate", True)
    for stage in plan["stages"]:
        assert stage["parameters"] == pytest.approx(total, rel=0.01)
        assert stage["active_parameters"] == pytest.approx(active, rel=0.04)


@pytest.mark.long
@pytest.mark.parametrize(
    "changes",
    [
        {"mesh": {"expert": 2}, "cluster": {"devices_per_host": 6}},
        {"model": {"param_dtype": "bfloat16"}, "optimizer": {"moment_dtype": "bfloat16"}} | WARMUP,
    ],
)
def test_the_estimates_state_bytes_are_those_of_real_arrays(tmp_path, changes):
    job = moe_job(tmp_path, **changes)
    [stage], [programs] = shoal.plan(job)["stages"], programs_of(job)
    model = programs.initial_model()
    for name, tree in {"weights": model, "optimizer_state": programs.begin(model, None)}.items():
        real = sum(array.addressable_shards[0].data.nbytes for array in jax.tree.leaves(tree))
        assert stage["bytes"][name] == real == shard_bytes(tree)


def test_snapshots_count_towards_a_host_and_auto_leaves_them_out_where_they_do_not_fit(tmp_path):
    def planned(every, across_slices="data", **cluster):
        settings = {
            "checkpoint": {"snapshot_every_steps": every},
            "cluster": {"slices": 2} | cluster,
        }
        mesh = {"across_slices": across_slices}
        plan = shoal.plan(toy_job(tmp_path, model={"width": 256}, mesh=mesh, **settings))
        return plan | plan["stages"][0]

    without, state = planned(None), 3 * 4 * 256 * 256  # weights and two moments
    assert planned(1)["host_bytes"] - without["host_bytes"] == pytest.approx(2 * state, rel=0.01)
    halves = planned(1, "fsdp")["snapshot_bytes"]  # a host's own, and its buddy's
    assert halves == pytest.approx(2 * state, rel=0.01)
    tight = {"host_memory_gib": (without["host_bytes"] + state) / GIB}
    auto, fixed = planned("auto", **tight), planned(1, **tight)
    assert (auto["fits"], auto["snapshot_bytes"], fixed["fits"]) == (True, 0, False)
    assert "snapshots of stage only are off" in auto["notices"][-1]
    assert "snapshot_every_steps=null" in fixed["notices"][-1]


@pytest.mark.long
def test_a_job_that_does_not_fit_exits_1_and_its_remedies_do(tmp_path):
    overrides = [
        "stages.0.memory.mode=minimal",
        "memory.offload_activations=null",
        "data.batch_size=1024",
    ]
    done = shoal_command("plan", QWEN, *overrides, "--json", check=False, cwd=tmp_path)
    [stage] = json.loads(done.stdout)["stages"]
    assert (done.returncode, stage["fits"], list(tmp_path.iterdir())) == (1, False, [])
    remedies = [remedy["overrides"] for remedy in stage["remedies"] if remedy["fits"]]
    assert remedies[0] == ["stages.0.memory.mode=balanced", "stages.0.data.microbatch_size=1"]
    for remedy in remedies:
        assert shoal.plan(shoal.load_job(QWEN, overrides + remedy))["fits"]


def test_under_a_target_the_remedy_is_another_target():
    [stage] = shoal.plan(QWEN, "v6e-8", compile=False)["stages"]
    assert stage["remedies"][0]["overrides"][0] == "--target=v6e-32"
    small_hosts = shoal.load_job(
        ROOT / "configs/kimi-k2/experts-96.yaml", {"cluster.host_memory_gib": 99}
    )
    assert not shoal.plan(small_hosts, "h100-96")["fits"]


@pytest.mark.long
def test_the_picture_has_every_host_of_512_devices_on_two_screens():
    shown = shoal_command("plan", ROOT / "configs/kimi-k2-1t.yaml").stdout
    assert "an estimate" in shown
    assert " 127 " in shown
    assert "[-, expert=16 context=8, fsdp=4, -]" in shown
    assert len(shown.splitlines()) < 100


def test_the_mesh_says_which_axes_cross_what_and_who_shares_a_group(tmp_path):
    cluster = {"slices": 2, "hosts_per_slice": 2, "devices_per_host": 4}
    mesh = {"context": 2, "expert_axes": ["fsdp", "context"]}
    found = shoal.plan(moe_job(tmp_path, cluster=cluster, mesh=mesh))["stages"][0]["mesh"]
    crosses = {axis: found["axes"][axis]["crosses"] for axis in ("data", "fsdp", "context")}
    assert crosses == {"data": "slices", "fsdp": "hosts", "context": None}
    assert found["hosts"][3]["devices"] == {
        "data": [1, 1, 1, 1],
        "fsdp": [2, 2, 3, 3],
        "context": [0, 1, 0, 1],
        "experts group": [1, 1, 1, 1],
        "context group": [6, 6, 7, 7],
    }


def test_the_smallest_elastic_size_must_fit_too():
    elastic = {"cluster.slices": {"min": 1, "max": 8}, "mesh.across_slices": "fsdp"}
    job = shoal.load_job(QWEN, elastic | {"cluster.topology": "4x4", "data.microbatch_size": 1})
    [stage] = shoal.plan(job)["stages"]
    assert [(size["slices"], size["fits"]) for size in stage["sizes"]] == [(1, False), (8, True)]
    assert not stage["fits"]
    [stage] = shoal.plan(job, "v5p-128", compile=False)["stages"]
    assert [(size["slices"], size["fits"]) for size in stage["sizes"]] == [(1, True)]


@pytest.mark.parametrize(
    ("mode", "sequences"), [("minimal", 2), ("minimal", 1), ("balanced", 1), ("maximum", 1)]
)
def test_auto_takes_the_fastest_memory_mode_and_largest_micro_batch_that_fit(mode, sequences):
    def planned(mode, **more):
        settings = {"memory.mode": mode, "memory.offload_activations": None} | more
        return shoal.plan(shoal.load_job(QWEN, settings))["stages"][0]

    wanted = planned(mode, **{"data.microbatch_size": sequences})
    room = {"cluster.device_memory_gib": 1.001 * wanted["device_bytes"] / GIB}
    assert planned("auto", **room)["sizes"][0] == wanted["sizes"][0] | {"fits": True}


def test_a_run_is_refused_if_its_state_alone_is_too_large(tmp_path):
    job = shoal.load_job(QWEN, {"cluster.topology": "2x4", "run_dir": tmp_path / "run"})
    with pytest.raises(shoal.JobError, match=r"needs 56.9 GiB .* has 31.2 GiB; `shoal plan`"):
        Launch(job, None, False).run()
    assert not (tmp_path / "run").exists()


def test_a_size_that_divides_no_weight_is_found_too_small():
    elastic = {"cluster.slices": {"min": 1, "max": 5}, "mesh.across_slices": "fsdp"}
    job = shoal.load_job(QWEN, elastic | {"cluster.topology": "2x4"})
    assert sizes_too_small(check_job(job)) == [{1, 5}]


@pytest.mark.parametrize(
    ("target", "topology", "hosts", "slices"),
    [
        ("v5p-256", "4x4x8", 32, 1),
        ("V5P-8", "2x2x1", 1, 1),
        ("v5e-8", "2x4", 1, 1),
        ("2xv6e-8x16", "8x16", 32, 2),
        ("v6e", "4x4", 4, 1),
        ("a100-80g-96", None, 12, 1),
    ],
)
def test_targets(target, topology, hosts, slices):
    found = target_cluster(target, devices=16)
    assert (found.topology, found.hosts_per_slice, found.slices.max) == (topology, hosts, slices)


@pytest.mark.parametrize(
    ("target", "message"),
    [("v5p-100", "nearest are v5p-64 and v5p-128"), ("v9-8", "the types are"), ("", "such as")],
)
def test_a_wrong_target_is_explained(target, message):
    with pytest.raises(shoal.JobError, match=message):
        shoal.plan(QWEN, target)


def test_any_trainer_has_a_plan_and_idle_settings_are_named(tmp_path):
    memory = {"mode": "maximum", "gradient_bucket_mb": 64}
    plan = shoal.plan(save(toy_job(tmp_path, memory=memory, cluster={"devices_per_host": 2})))
    sizes = plan["stages"][0]["bytes"]
    assert (sizes["weights"], sizes["gradients"], sizes["optimizer_state"]) == (32, 32, 72)
    assert plan["notices"] == [
        "memory.remat has no effect with this trainer",
        "memory.offload_activations has no effect with this trainer",
        "memory.offload_optimizer saves nothing on CPU, where a device's memory is the host's",
        "memory.gradient_bucket_mb has no effect on CPU, only on GPU and TPU",
    ]
