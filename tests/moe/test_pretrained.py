import json
import shutil

import jax
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import shoal
from shoal.preflight import check_job
from shoal_trainers.moe.config import MoeConfig
from support import dense_reference
from support.in_process import call, programs_of
from support.jobs import CONFORMANCE


def case_job(tmp_path, case="deepseek-v32", **overrides):
    overrides = {key.replace("__", "."): value for key, value in overrides.items()}
    return shoal.load_job(CONFORMANCE / case / "job.yaml", {"run_dir": tmp_path} | overrides)


def config_of(job):
    return MoeConfig(model=job.model, objective={}).model


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(CONFORMANCE / "deepseek-v32/model", tmp_path / "model")


def edit_config(folder, drop=(), **changes):
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({k: config[k] for k in config if k not in drop}))


@pytest.mark.parametrize("case", sorted(folder.name for folder in CONFORMANCE.iterdir()))
def test_logits_equal_pytorchs(tmp_path, case):
    programs = programs_of(case_job(tmp_path, case, data__batch_size=2))[-1]
    model, batch = programs.initial_model(), programs.stage.examples("train", np.arange(2))
    got = call(programs, lambda m, b: programs.stage.forward(m, b, {"lm"})["logits"], model, batch)
    np.testing.assert_allclose(got, np.load(CONFORMANCE / case / "logits.npy"), atol=1e-4)


def test_the_dense_reference_gives_pytorchs_logits_too(tmp_path):
    job = case_job(tmp_path)
    programs = programs_of(job)[-1]
    row = {name: rows[0] for name, rows in programs.stage.examples("train", np.arange(1)).items()}
    forward = jax.jit(lambda m: dense_reference.forward(m, row, config_of(job), sparse=True)[0])
    wanted = np.load(CONFORMANCE / "deepseek-v32/logits.npy")[0]
    np.testing.assert_allclose(forward(jax.device_get(programs.initial_model())), wanted, atol=1e-4)


def test_bfloat16_shards_load_exactly_onto_a_sharded_mesh(tmp_path, folder):
    tensors = load_file(folder / "model.safetensors")
    tensors = {name: tensor.astype(ml_dtypes.bfloat16) for name, tensor in tensors.items()}
    (folder / "model.safetensors").unlink()
    places = {name: f"part-{number % 2}.safetensors" for number, name in enumerate(tensors)}
    for file in set(places.values()):
        save_file({name: tensors[name] for name in tensors if places[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))

    job = case_job(tmp_path, model__pretrained=folder, cluster__devices_per_host=4, mesh__expert=2)
    model = programs_of(job)[0].initial_model()
    experts = model["stacks.1.mlp.experts.up_proj.weight"]
    assert experts.addressable_shards[0].data.shape == (2, 8, 16, 16)
    loaded = dense_reference.by_hub_name(jax.device_get(model), config_of(job))
    assert loaded.keys() == tensors.keys()
    for name, tensor in tensors.items():
        np.testing.assert_array_equal(loaded[name], tensor.astype(np.float32))


def test_use_indexer_adds_a_fresh_indexer_to_a_checkpoint_without_one(tmp_path):
    indexer = {"use_indexer": True, "indexer_n_heads": 2, "indexer_head_dim": 8}
    model = jax.device_get(
        programs_of(case_job(tmp_path, "kimi-k2", model=indexer))[0].initial_model()
    )
    stored = load_file(CONFORMANCE / "kimi-k2/model/model.safetensors")
    np.testing.assert_array_equal(model["lm_head.weight"], stored["lm_head.weight"])
    assert model["stacks.1.self_attn.indexer.wk.weight"].std() == pytest.approx(0.02, rel=0.2)


def test_the_old_spelling_of_rope_means_the_same(tmp_path, folder):
    job = case_job(tmp_path, model__pretrained=folder)
    new = config_of(job)
    rope = json.loads((folder / "config.json").read_text())["rope_parameters"]
    theta, scaling = rope.pop("rope_theta"), {"type": rope.pop("rope_type"), **rope}
    edit_config(folder, drop=["rope_parameters"], rope_theta=theta, rope_scaling=scaling)
    assert config_of(job) == new


def test_the_job_overrides_a_checkpoints_setting_in_any_spelling(tmp_path):
    config = config_of(case_job(tmp_path, model={"rope_scaling": None, "first_k_dense_replace": 2}))
    assert config.rope_parameters.rope_type == "default"
    assert config.routed_layers == [False, False, True]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hidden_act": "gelu"}, "model.hidden_act = 'gelu': only silu"),
        ({"quantization_config": {"fmt": "e4m3"}}, "model.quantization_config .* not implemented"),
        ({"model_type": "llama"}, "model.model_type = 'llama': should be 'deepseek_v32'"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "rope_type = 'longrope'"),
        ({"kv_lora_rank": 8}, r"has shape \[\d+.*\], but the model needs"),
        ({"attention_bias": True}, r"the tensor model.layers.0.self_attn.\w+.bias is missing"),
    ],
)
def test_a_checkpoint_that_cannot_be_honoured_is_refused(tmp_path, folder, changes, message):
    edit_config(folder, **changes)
    with pytest.raises(shoal.JobError, match=message):
        check_job(case_job(tmp_path, model__pretrained=folder))


def test_a_truncated_checkpoint_is_refused(tmp_path, folder):
    weights = folder / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(shoal.JobError, match=r"cannot read model\.safetensors"):
        check_job(case_job(tmp_path, model__pretrained=folder))
