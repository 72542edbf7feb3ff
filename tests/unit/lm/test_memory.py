"""The memory settings change what remat saves and offloads, and never a result."""

import json
import subprocess
import sys

import pytest

import shoal
from support.gradients import assert_equals_reference, programs_for
from support.in_process import programs_of, random_model
from support.jobs import ROOT, moe_job
from support.processes import WITH_LIBTPU, needs_libtpu, shoal_command
from support.traced import equations, traced_step

TWELVE = {"cluster": {"devices_per_host": 12}, "mesh": {"context": 2}}


def backward_gathers(tmp_path, reshard):
    """Returns the number of devices in each all-gather that the layers' backward pass repeats."""
    job = moe_job(
        tmp_path, memory={"reshard_after_forward": reshard}, cluster={"devices_per_host": 8}
    )
    traced = traced_step(programs_of(job)[0])

    repeated = (e for e in equations(traced.jaxpr) if e.params.get("differentiated"))
    inside = (inner for e in repeated for inner in equations(e.params["jaxpr"]))
    return [e.params["axis_size"] for e in inside if e.primitive.name == "all_gather"]


@pytest.mark.long
def test_resharding_decides_what_the_backward_pass_gathers_again(tmp_path):
    assert max(backward_gathers(tmp_path, True)) == 8
    assert max(backward_gathers(tmp_path, 2)) == 2
    assert not backward_gathers(tmp_path, False)


def test_full_remat_selects_the_top_k_keys_only_once(tmp_path):
    job = moe_job(tmp_path, memory={"remat": "full"}, objective={"indexer_sparse_training": True})
    jaxpr = traced_step(programs_of(job)[0]).jaxpr

    def selects(jaxpr):  # only the radix select reads floats as integers
        return any(e.primitive.name == "bitcast_convert_type" for e in equations(jaxpr))

    repeated = [e.params["jaxpr"] for e in equations(jaxpr) if e.params.get("differentiated")]
    assert selects(jaxpr)
    assert repeated
    assert not any(map(selects, repeated))


@pytest.mark.extended
@pytest.mark.parametrize(
    "memory",
    [
        {"reshard_after_forward": 2, "remat": "selective"},
        {"mode": "aggressive", "reshard_after_forward": False},
    ],
    ids=str,
)
def test_gradients_are_the_references_under_remat_and_resharding(tmp_path, memory):
    programs = programs_for(tmp_path, memory=memory, **TWELVE)
    assert_equals_reference(programs, random_model(programs))


@pytest.mark.parametrize(
    ("memory", "mesh", "message"),
    [
        ({"reshard_after_forward": 3}, {}, "= 3: should divide the 4 devices"),
        ({"reshard_after_forward": False}, {"pipeline": 2}, "= false: a pipeline would keep"),
        ({"reshard_after_forward": 0}, {}, "should be true, false or a number of devices"),
    ],
)
def test_resharding_that_cannot_work_is_refused(tmp_path, memory, mesh, message):
    with pytest.raises(shoal.JobError, match=message):
        shoal.plan(moe_job(tmp_path, memory=memory, mesh=mesh, cluster={"devices_per_host": 4}))


@pytest.mark.long
def test_offloads_reach_the_program_for_a_gpu(tmp_path):
    def moved(**memory):
        job = moe_job(tmp_path, memory=memory, cluster={"accelerator": "gpu"})
        traced = traced_step(programs_of(job)[0])
        program = traced.lower(lowering_platforms=("cuda",)).as_text()
        moves = (e for e in equations(traced.jaxpr) if e.primitive.name == "device_put")
        return "pinned_host" in program, {e.outvars[0].aval.shape for e in moves}

    layer_input, topk_bitmask = (4, 20, 16), (4, 20, 1, 20)
    assert moved(mode="aggressive") == (True, {layer_input, topk_bitmask})
    on_host, moments = moved(offload_optimizer=True)
    assert on_host
    assert {shape for shape in moments if len(shape) == 4} == {(1, 8, 8, 16), (1, 8, 16, 8)}


@pytest.mark.extended
@needs_libtpu
def test_memory_mode_maximum_needs_far_less_of_a_tpu():
    """Each mode takes a minute to compile; docs/memory.md has all four."""
    job = ROOT / "benchmarks/activation-heavy.yaml"
    narrower = ["model.hidden_size=256", "model.intermediate_size=512", "data.seq_len=1024"]
    narrower += ["model.num_attention_heads=2", "model.vocab_size=1024"]
    narrower += ["stages=[{name: a, steps: 1}, {name: b, steps: 1, memory: {mode: maximum}}]"]
    done = shoal_command("plan", job, *narrower, "--target", "v6e-4", "--json", env=WITH_LIBTPU)
    plan = json.loads(done.stdout)
    sizes = [stage["device_bytes"] for stage in plan["stages"]]
    assert plan["method"] == "compiled"
    assert sizes[-1] <= 0.4 * sizes[0]
    offloaded = [stage["bytes"]["host_activations"] > 0 for stage in plan["stages"]]
    assert offloaded == [False, True]


@pytest.mark.extended
@needs_libtpu
def test_buckets_and_prefetching_change_a_tpus_program(tmp_path):
    command = [sys.executable, "-m", "support.fsdp_controls", tmp_path]
    (small, waiting), (large, early) = json.loads(subprocess.check_output(command, env=WITH_LIBTPU))
    assert small > large  # reductions
    assert waiting == 0 < early  # gathers that overlap other work
