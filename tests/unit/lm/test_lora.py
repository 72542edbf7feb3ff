"""LoRA, against the same model with merged weights and against PEFT."""

import json
import math
import re

import jax
import numpy as np
import pytest

import shoal
from shoal.driver.preflight import check_job
from shoal_trainers.lm.roles import adapted_weight, adapter_paths
from support.gradients import BATCH, SEQ_LEN, assert_same
from support.hub_folders import (
    assert_bit_identical,
    case_job,
    logits_of,
    read_by_transformers,
    run_holding,
    tensors_in,
)
from support.in_process import call, programs_of, random_model, train
from support.jobs import CONFORMANCE, moe_job
from support.tiers import extended, long

LORA = {"rank": 3, "alpha": 5, "targets": "all-linear"}
DEEPSEEK = {"num_hidden_layers": 3, "first_k_dense_replace": 1, "num_attention_heads": 4}


def merged(model):
    whole = {path: array for path, array in model.items() if not adapted_weight(path)}
    for path in {*map(adapted_weight, model)} - {None}:
        a, b = (model[factor] for factor in adapter_paths(path))
        whole[path] = model[path] + np.float32(5 / 3) * b @ a
    return whole


def tuned(programs):
    """Returns the pretrained weights, with adapters that are not zero."""
    adapters = {p: a for p, a in random_model(programs).items() if adapted_weight(p)}
    return jax.device_get(programs.initial_model()) | {p: a / 2 for p, a in adapters.items()}


@pytest.mark.parametrize(
    ("model", "mesh"),
    [
        long(DEEPSEEK, {"expert": 2, "tensor": 2, "tensor_transpose": 2}),
        extended(DEEPSEEK, {"pipeline": 2, "fsdp": 3}),
        extended({"model_type": "qwen3_moe"}, {"expert": 2, "tensor": 2, "context": 2}),
    ],
)
def test_the_adapters_gradients_follow_by_the_chain_rule_from_the_merged_weights(
    tmp_path, model, mesh
):
    objective = {"indexer_loss_weight": 0, "balance_loss_weight": 0}
    settings = {"data": {"seq_len": SEQ_LEN}, "objective": objective}
    cluster = {"devices_per_host": math.prod(mesh.values())}
    [plain] = programs_of(moe_job(tmp_path, model=model, **settings))
    [programs] = programs_of(
        moe_job(tmp_path, model=model | {"lora": LORA}, mesh=mesh, cluster=cluster, **settings)
    )
    weights = random_model(programs)
    of_merged = call(plain, plain.stage.gradients, merged(weights), BATCH)[0]
    wanted = {}
    for path in {*map(adapted_weight, weights)} - {None}:
        a, b = adapter_paths(path)
        wanted[a] = 5 / 3 * weights[b].mT @ of_merged[path]
        wanted[b] = 5 / 3 * of_merged[path] @ weights[a].mT
    assert any(".experts." in path for path in wanted)
    assert_same(call(programs, programs.stage.gradients, weights, BATCH)[0], wanted)


@pytest.mark.long
def test_it_starts_as_the_checkpoint_and_only_the_adapters_train(tmp_path):
    lora = {"targets": ["v_proj", "down_proj"]}
    job = case_job(tmp_path, "granitemoe", model={"lora": lora, "param_dtype": "bfloat16"})
    [programs] = programs_of(job)
    before = jax.device_get(programs.initial_model())
    batch = programs.stage.examples("train", np.arange(16))
    after, carry, rows = train(programs, before, [batch, batch])

    expected = json.loads((CONFORMANCE / "granitemoe/expected.json").read_text())["steps"][0]
    assert rows[0]["loss/lm"] == pytest.approx(expected["loss/lm"], rel=2e-3)
    assert rows[1]["loss/lm"] < rows[0]["loss/lm"]
    adapters = {
        f"stacks.0.{module}.lora_{factor}.weight"
        for module in ("self_attn.v_proj", "mlp.experts.down_proj")
        for factor in "AB"
    }
    assert {p for p in before if (before[p] != after[p]).any()} == adapters
    assert carry["adam"]["mu"].keys() == adapters
    assert {after[path].dtype for path in adapters} == {np.dtype("float32")}


@pytest.mark.extended
def test_no_frozen_experts_gradient_is_computed(tmp_path):
    def multiplies_out_an_expert(lora):
        model = {"model_type": "qwen3_moe", "moe_intermediate_size": 22, "lora": lora}
        program = programs_of(moe_job(tmp_path, model=model))[0].step.as_text()
        return bool(re.search(r"= f32\[(16,(22|44)|(22|44),16)\]\S* dot\(", program))

    assert multiplies_out_an_expert(None)
    assert not multiplies_out_an_expert(LORA)


def test_an_indexer_trains_beside_the_adapters_only_if_the_job_asks(tmp_path):
    def trains_indexer(**objective):
        job = moe_job(tmp_path, model={"lora": LORA}, objective=objective)
        return any(".indexer." in part.path for part in programs_of(job)[0].stage.trained)

    assert not trains_indexer()
    assert trains_indexer(indexer_loss_weight=1)
    assert trains_indexer(lm_loss_weight=0)


@pytest.mark.parametrize(
    ("lora", "message"),
    [
        ({}, "'q_proj' names no projection .* choose from .*q_b_proj"),
        ({"targets": ["o_proj", "lm_head"]}, "'lm_head' names no projection"),
        ({"targets": ["proj"]}, "'proj' names no projection"),
        ({"targets": []}, r"model.lora.targets = \[\]"),
        ({"r": 8}, "model.lora.r = 8: unknown key; Shoal calls it rank"),
        ({"rank": 0}, "model.lora.rank = 0"),
    ],
)
def test_bad_settings_are_refused(tmp_path, lora, message):
    with pytest.raises(shoal.JobError, match=message):
        check_job(moe_job(tmp_path, model={"lora": lora}))


def test_an_export_merges_the_adapters(tmp_path):
    job = case_job(tmp_path, "granitemoe", model={"lora": LORA})
    model = random_model(programs_of(job)[0])
    out = run_holding(job, model).export(tmp_path / "out")
    plain = run_holding(case_job(tmp_path / "plain", "granitemoe"), merged(model))
    wanted = plain.export(tmp_path / "wanted")
    assert_same(tensors_in(out), tensors_in(wanted))
    assert (out / "config.json").read_text() == (wanted / "config.json").read_text()


def test_a_run_starts_from_another_runs_adapters(tmp_path):
    job = case_job(tmp_path, "llama", model={"lora": LORA})
    model = random_model(programs_of(job)[0])
    run_holding(job, model)
    [second] = programs_of(case_job(tmp_path / "2", "llama", model={"pretrained": job.run_dir}))
    assert_bit_identical(second.initial_model(), model)


def test_an_adapter_that_peft_could_not_use_is_refused(tmp_path):
    jobs = {
        "has no model.lora": case_job(tmp_path / "a", "llama"),
        "has no model.pretrained": moe_job(tmp_path / "b", model={"lora": LORA}),
        "only together": case_job(tmp_path / "c", "mixtral", model={"lora": {"targets": ["w1"]}}),
    }
    for message, job in jobs.items():
        run = run_holding(job, random_model(programs_of(job)[0]))
        with pytest.raises(shoal.JobError, match=message):
            run.export(tmp_path / "out", adapter=True)
        assert not (tmp_path / "out").exists()


@pytest.mark.extended
def test_peft_loads_the_adapters_and_gives_our_logits(tmp_path):
    cases = [
        ("llama", ["q_proj", "v_proj"]),
        ("llama-options", "all-linear"),
        ("granitemoe", "all-linear"),
        ("granitemoe", ["output_linear"]),
        ("mixtral", ["w1", "w3", "o_proj"]),
        ("kimi-k2", "all-linear"),
        ("glm4-moe", ["shared_experts.down_proj", "self_attn.k_proj"]),
    ]
    folders = []
    for number, (case, targets) in enumerate(cases):
        job = case_job(tmp_path / str(number), case, model={"lora": LORA | {"targets": targets}})
        programs = programs_of(job)[0]
        run = run_holding(job, model := tuned(programs))
        folders.append(out := run.export(f"{job.run_dir}-adapter", adapter=True))
        np.save(out / "tokens.npy", programs.stage.examples("train", np.arange(2))["inputs"])
        np.save(out / "ours.npy", logits_of(programs, model))
    for case, folder, report in zip(cases, folders, read_by_transformers(folders), strict=True):
        ours = np.load(folder / "ours.npy")
        np.testing.assert_allclose(report["logits"], ours, atol=1e-4, err_msg=str(case))
