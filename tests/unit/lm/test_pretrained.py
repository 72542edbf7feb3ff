import json
import shutil

import jax
import ml_dtypes
import numpy as np
import pytest

import shoal
from shoal.checkpoint import safetensors
from shoal.driver.preflight import check_job
from shoal_trainers.lm.config import LmConfig
from support import dense_reference
from support.conformance import in_tiers
from support.hub_folders import (
    CASES,
    assert_bit_identical,
    case_job,
    edit_config,
    logits_of,
    run_holding,
    store,
    tensors_in,
)
from support.in_process import programs_of, random_model
from support.jobs import CONFORMANCE, DENSE

UP = "model.layers.1.mlp.experts.3.up_proj.weight"
FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic"}


def config_of(job):
    return LmConfig(model=job.model, objective={}).model


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(CONFORMANCE / "deepseek-v32/model", tmp_path / "model")


def loaded(job):
    model = jax.device_get(programs_of(job)[0].initial_model())
    return dense_reference.by_hub_name(model, config_of(job))


@pytest.mark.parametrize("case", in_tiers(CASES))
def test_logits_equal_pytorchs(tmp_path, case):
    programs = programs_of(case_job(tmp_path, case, data__batch_size=2))[-1]
    got = logits_of(programs, programs.initial_model())
    np.testing.assert_allclose(got, np.load(CONFORMANCE / case / "logits.npy"), atol=1e-4)


@pytest.mark.long
def test_the_dense_reference_gives_pytorchs_logits_too(tmp_path):
    job = case_job(tmp_path)
    programs = programs_of(job)[-1]
    sequence = jax.tree.map(lambda a: a[0], programs.stage.examples("train", np.arange(1)))
    forward = jax.jit(
        lambda m: dense_reference.forward(m, sequence, config_of(job), sparse=True)[0]
    )
    wanted = np.load(CONFORMANCE / "deepseek-v32/logits.npy")[0]
    np.testing.assert_allclose(forward(jax.device_get(programs.initial_model())), wanted, atol=1e-4)


def test_bfloat16_shards_load_exactly_onto_a_sharded_mesh(tmp_path, folder):
    tensors = {n: tensor.astype(ml_dtypes.bfloat16) for n, tensor in tensors_in(folder).items()}
    store(folder, tensors, shards=2)
    job = case_job(tmp_path, model__pretrained=folder, cluster__devices_per_host=4, mesh__expert=2)
    assert_bit_identical(loaded(job), {name: t.astype(np.float32) for name, t in tensors.items()})


def test_each_slice_of_a_weight_is_read_once_and_alone(tmp_path, monkeypatch):
    reads, read = [], safetensors.Tensor.read
    monkeypatch.setattr(safetensors.Tensor, "read", lambda *a: reads.append(read(*a)) or reads[-1])
    mesh = {"data": 2, "fsdp": 2, "expert": 2, "tensor": 2}
    tensors = loaded(case_job(tmp_path, cluster__devices_per_host=16, mesh=mesh))
    assert sum(part.size for part in reads) == sum(tensor.size for tensor in tensors.values())
    assert (
        max(part.size for part in reads)
        == tensors["model.layers.0.self_attn.indexer.wq_b.weight"].size / 8
    )


@pytest.mark.parametrize(
    ("block", "scale_type"),
    [([5, 12], np.float32), ([128, 128], ml_dtypes.float8_e8m0fnu), (None, np.float32)],
)
def test_fp8_weights_are_multiplied_by_their_blocks_scales(tmp_path, folder, block, scale_type):
    tensors, random = tensors_in(folder), np.random.default_rng(0)
    wanted = dict(tensors)
    for name in [name for name in tensors if "_proj." in name or ".wq_b." in name]:
        shape, size = tensors[name].shape, block or tensors[name].shape
        scales = random.uniform(0.001, 0.1, -(np.array(shape) // -np.array(size))).astype(
            scale_type
        )
        tensors[name] = (100 * tensors[name]).astype(ml_dtypes.float8_e4m3fn)
        tensors[f"{name}_scale_inv"] = scales if block else scales.reshape(())
        each = np.kron(scales.astype(np.float32), np.ones(size, np.float32))[: shape[0], : shape[1]]
        wanted[name] = tensors[name].astype(np.float32) * each
    store(folder, tensors, shards=3)  # so a weight and its scales may be in different files
    edit_config(folder, quantization_config=FP8 | {"weight_block_size": block})
    job = case_job(tmp_path, model__pretrained=folder, cluster__devices_per_host=8, mesh__tensor=2)
    assert_bit_identical(loaded(job), wanted)


def test_what_is_left_out_is_named(tmp_path, folder):
    extra = {
        f"model.layers.3.{name}.weight": np.ones(2, np.float32) for name in ("enorm", "eh_proj")
    }
    store(folder, tensors_in(folder) | extra)
    edit_config(folder, num_nextn_predict_layers=1, novelty=3, unset=None, _commit="a")
    model = {"pretrained": folder, "use_indexer": False}
    stages = [{"name": "dense", "steps": 1, "optimizer": {"lr": 0}, "objective": DENSE}]
    notices = check_job(case_job(tmp_path, model=model, stages=stages)).notices
    assert [notice.split(": ")[-1] for notice in notices] == [
        "skipping the indexer, as model.use_indexer is false (15 tensors)",
        "skipping the multi-token-prediction layers (2 tensors)",
        "not using its settings novelty",
    ]


@pytest.mark.long
def test_use_indexer_adds_a_fresh_indexer_to_a_checkpoint_without_one(tmp_path):
    indexer = {"use_indexer": True, "indexer_n_heads": 2, "indexer_head_dim": 8}
    job = case_job(tmp_path, "kimi-k2", model=indexer)
    tensors = loaded(job)
    assert tensors["model.layers.1.self_attn.indexer.wk.weight"].std() == pytest.approx(
        0.02, rel=0.2
    )
    kept = {name: tensor for name, tensor in tensors.items() if ".indexer." not in name}
    assert_bit_identical(kept, tensors_in(CONFORMANCE / "kimi-k2/model"))
    assert "a fresh one is added" in check_job(job).notices[0]


def test_a_hub_id_is_found_in_the_hubs_cache(tmp_path, folder, monkeypatch):
    repository, commit = tmp_path / "cache/models--owner--tiny", "0" * 40
    store(folder, tensors := tensors_in(folder), shards=2)
    shutil.copytree(folder, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    assert_bit_identical(loaded(case_job(tmp_path, model__pretrained="owner/tiny")), tensors)


def test_another_runs_newest_or_named_checkpoint_is_a_pretrained_model(tmp_path):
    first = case_job(tmp_path / "first", "qwen3-moe")
    models = [random_model(programs_of(first)[0], seed) for seed in range(2)]
    run_dir = run_holding(first, *models).run_dir
    for path, model in [(run_dir, models[1]), (run_dir / "checkpoints/1", models[0])]:
        mesh = {"cluster__devices_per_host": 8, "mesh": {"expert": 2, "tensor": 2}}
        job = case_job(tmp_path, "qwen3-moe", model__pretrained=path, **mesh)
        assert_bit_identical(programs_of(job)[0].initial_model(), model)
    with pytest.raises(shoal.JobError, match=r"embed_tokens.weight it has \[128, 32\]"):
        check_job(case_job(tmp_path, "qwen3-moe", model={"pretrained": run_dir, "vocab_size": 200}))
    gone = case_job(tmp_path, "qwen3-moe", model__pretrained=run_dir / "checkpoints/7")
    with pytest.raises(shoal.JobError, match="has kept only the steps 1, 2"):
        check_job(gone)
    assert check_job(gone, anew=False).weights.endswith("step 7")  # a resume needs no weights
    with pytest.raises(shoal.JobError, match="is this job's own run_dir"):
        shoal.run(case_job(tmp_path, run_dir=run_dir, model__pretrained=run_dir), fresh=True)


def test_text_is_not_read_as_bytes_for_a_model_with_another_kind_of_tokenizer(tmp_path, folder):
    (folder / "tiktoken.model").write_text("IQ== 0")
    (tmp_path / "text.txt").write_text("some text")
    with pytest.raises(shoal.JobError, match=r"tokenizer in tiktoken\.model.* set data\.tokenizer"):
        check_job(case_job(tmp_path, model__pretrained=folder, data__train=tmp_path / "text.txt"))
    assert [*check_job(case_job(tmp_path, model__pretrained=folder)).companions] == [
        "tiktoken.model"
    ]


def test_qwen3s_published_spelling_means_the_same(tmp_path):
    folder = shutil.copytree(CONFORMANCE / "qwen3-moe/model", tmp_path / "model")
    stage = {
        "name": "a",
        "steps": 1,
        "optimizer": {"lr": 0},
        "objective": {"balance_loss_weight": 1},
    }
    job = case_job(tmp_path, "qwen3-moe", model__pretrained=folder, stages=[stage])
    new = config_of(job)
    old = {"num_experts": 16, "rope_theta": 1e6, "rope_scaling": None, "max_window_layers": 2}
    edit_config(folder, drop=["num_local_experts", "rope_parameters"], **old)
    assert (config_of(job), check_job(job).notices) == (new, [])


def test_the_old_spelling_of_rope_means_the_same(tmp_path, folder):
    job = case_job(tmp_path, model__pretrained=folder)
    new = config_of(job)
    rope = json.loads((folder / "config.json").read_text())["rope_parameters"]
    theta, scaling = rope.pop("rope_theta"), {"type": rope.pop("rope_type"), **rope}
    edit_config(folder, drop=["rope_parameters"], rope_theta=theta, rope_scaling=scaling)
    assert config_of(job) == new


@pytest.mark.parametrize(
    "off",
    [{"rope_scaling": None}, {"rope_parameters": None}, {"rope_parameters": {"type": "default"}}],
)
def test_the_job_overrides_a_checkpoints_setting_in_any_spelling(tmp_path, off):
    config = config_of(case_job(tmp_path, model=off | {"first_k_dense_replace": 2}))
    assert config.rope_parameters.rope_type == "default"
    assert config.routed_layers == [False, False, True]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hidden_act": "gelu"}, "model.hidden_act = 'gelu': only silu"),
        (
            {"quantization_config": {"fmt": "e4m3"}},
            "its quantization_config names .* only quant_method fp8",
        ),
        ({"quantization_config": FP8 | {"weight_block_size": [0]}}, "two positive numbers"),
        ({"partial_rotary_factor": 0.5}, "model.partial_rotary_factor = 0.5: only 1"),
        ({"layer_types": ["indexed_attention", "linear_attention"]}, "model.layer_types"),
        ({"scoring_func": "softmax"}, "model.scoring_func = 'softmax': only sigmoid"),
        (
            {"rope_interleave": False},
            "model.rope_interleave = False: needs model.use_indexer: false",
        ),
        ({"n_shared_experts": 0}, "no place for the tensor model.layers.1.mlp.shared_experts"),
        ({"model_type": "gemma"}, "model.model_type = 'gemma': should be one of deepseek_v32"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "rope_type = 'longrope'"),
        ({"kv_lora_rank": 8}, r"has shape \[\d+.*\], but the model needs"),
        ({"attention_bias": True}, r"the tensor model.layers.0.self_attn.\w+.bias is missing"),
    ],
)
def test_a_checkpoint_that_cannot_be_honoured_is_refused(tmp_path, folder, changes, message):
    edit_config(folder, **changes)
    with pytest.raises(shoal.JobError, match=message):
        check_job(case_job(tmp_path, model__pretrained=folder))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: {n: t[n] for n in t if n != UP}, f"the tensor {UP} is missing"),
        (lambda t: {n: t[n] for n in t if ".indexer." not in n}, "indexer.* is missing"),
        (lambda t: t | {UP: t[UP].T.copy()}, rf"{UP} has shape \[32, 16\], but .* \[16, 32\]"),
        (lambda t: t | {UP: t[UP].astype(np.int8)}, f"{UP} is stored as I8"),
        (lambda t: t | {UP: t[UP].astype(ml_dtypes.float8_e4m3fn)}, "_scale_inv is missing"),
        (lambda t: t | {f"{UP}_scale_inv": np.ones((1, 1), "f")}, "no place for .*_scale_inv"),
    ],
)
def test_a_wrong_tensor_is_refused_by_name(tmp_path, folder, change, message):
    store(folder, change(tensors_in(folder)))
    with pytest.raises(shoal.JobError, match=message):
        check_job(case_job(tmp_path, model__pretrained=folder))


def test_a_truncated_checkpoint_is_refused(tmp_path, folder):
    weights = folder / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(shoal.JobError, match=r"cannot read model\.safetensors"):
        check_job(case_job(tmp_path, model__pretrained=folder))
