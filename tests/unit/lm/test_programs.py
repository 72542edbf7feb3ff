"""What the step's program holds, on the CPU and for accelerators that are not here."""

import json
import math
import re
import subprocess
import sys

import pytest

from support.in_process import programs_of
from support.jobs import DENSE, WARMUP, moe_job
from support.processes import WITH_LIBTPU, needs_libtpu
from support.tiers import extended, long
from support.traced import traced_step

LENGTH, VOCABULARY = 8192, 4099


@pytest.mark.parametrize(
    "stage",
    [
        long({"objective": DENSE}),
        WARMUP,
        long({"model": {"indexer_topk": 64}}),
        long({"model": {"indexer_topk": 2048}}),
    ],
    ids=["dense", "warm-up", "gathered", "masked"],
)
def test_no_array_is_length_by_length_or_length_by_vocabulary(tmp_path, stage):
    model = {"vocab_size": VOCABULARY} | stage.get("model", {})
    job = moe_job(tmp_path, **stage | {"model": model}, data={"seq_len": LENGTH, "batch_size": 1})
    program = traced_step(programs_of(job)[0]).lower().as_text()
    shapes = {tuple(map(int, s.split("x"))) for s in re.findall(r"tensor<([\dx]+)x\w+>", program)}
    assert any(LENGTH in shape for shape in shapes)
    assert max(map(math.prod, shapes)) <= LENGTH * LENGTH / 16
    assert any(shape[-1] == VOCABULARY for shape in shapes) == (stage is not WARMUP)


@pytest.mark.long
def test_the_program_does_not_grow_with_the_layers(tmp_path):
    def lines(layers):
        [programs] = programs_of(moe_job(tmp_path, model={"num_hidden_layers": layers}))
        return traced_step(programs).lower().as_text().count("\n")

    assert lines(32) == pytest.approx(lines(4), rel=0.01)


def test_the_step_lowers_for_cuda_with_its_kernels_and_a_ragged_all_to_all(tmp_path):
    job = moe_job(
        tmp_path,
        model={"dtype": "bfloat16", "hidden_size": 128, "moe_intermediate_size": 64},
        objective=DENSE,
        data={"seq_len": 128},
        cluster={"accelerator": "gpu", "devices_per_host": 4},
        mesh={"expert": 4},
    )
    program = traced_step(programs_of(job)[0]).lower(lowering_platforms=("cuda",)).as_text()
    for kernel in ("ragged_all_to_all", "flash_attention_dkv_kernel", "grouped_matmul_dw"):
        assert kernel in program
    assert "ragged_dot" not in program  # which compiles to every row by every matrix


@pytest.mark.parametrize(("top_k", "peers"), [long(4, 2), long(2, 4)])
def test_the_all_to_all_stays_within_a_gpu_host_if_a_token_has_more_experts_than_hosts(
    tmp_path, top_k, peers
):
    job = moe_job(
        tmp_path,
        model={"n_routed_experts": 8, "num_experts_per_tok": top_k, "n_group": 1, "topk_group": 1},
        objective=DENSE,
        cluster={"accelerator": "gpu", "hosts_per_slice": 2, "devices_per_host": 2},
        mesh={"expert": 4},
    )
    program = traced_step(programs_of(job)[0]).lower(lowering_platforms=("cuda",)).as_text()
    groups = re.findall(r"ragged_all_to_all.*replica_groups = dense<\[(\[.*?\])", program)
    assert set(groups) == {str(list(range(peers)))}


@pytest.mark.long
def test_the_step_lowers_for_tpus_with_splash_attention_under_context_parallelism(tmp_path):
    job = moe_job(
        tmp_path,
        model={"dtype": "bfloat16", "first_k_dense_replace": 2, "num_hidden_layers": 2},
        objective=DENSE,
        data={"seq_len": 4096, "batch_size": 1},
        cluster={"accelerator": "tpu", "type": "v5p", "topology": "2x2x1"},
        mesh={"context": 4},
    )
    program = traced_step(programs_of(job)[0]).lower(lowering_platforms=("tpu",)).as_text()
    for kernel in ("splash_mha_fwd", "splash_mha_dq", "splash_mha_dkv"):
        assert kernel in program


@pytest.mark.long
def test_no_matmul_of_a_float32_model_is_rounded_on_an_accelerator(tmp_path):
    [programs] = programs_of(moe_job(tmp_path, cluster={"accelerator": "gpu"}))
    program = traced_step(programs).lower(lowering_platforms=("cuda",)).as_text()
    matmuls = re.findall(r"stablehlo.dot_general.*", program)
    assert matmuls
    assert all("[HIGHEST, HIGHEST]" in matmul for matmul in matmuls)


@needs_libtpu
@pytest.mark.parametrize(("chip", "stage"), [long("v5p", "dense"), extended("v6e", "sparse")])
def test_the_step_compiles_for_tpus_with_their_kernels(tmp_path, chip, stage):
    command = [sys.executable, "-m", "support.for_tpu", chip, stage, tmp_path]
    found = json.loads(subprocess.check_output(command, env=WITH_LIBTPU | {"XLA_FLAGS": ""}))
    assert found["ragged-all-to-all"]
    assert found["gmm"]
    assert bool(found["splash"]) == (stage == "dense")
