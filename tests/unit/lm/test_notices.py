"""Each model and objective setting either acts or gets a notice, and other jobs get none."""

import re
import shutil

import pytest

import shoal
from shoal.driver.preflight import check_job
from shoal.job.overrides import merged
from support.hub_folders import case_job, edit_config
from support.jobs import CONFORMANCE, ROOT, moe_job

DEEPSEEK = {"model": {"first_k_dense_replace": 1}}
QWEN = {"model": {"model_type": "qwen3_moe"}, "objective": {"balance_loss_weight": 0.01}}
UNBALANCED = {"objective": {"balance_loss_weight": 0}}
RING = {"mesh": {"use_ring_of_experts": True}}
YARN = {"rope_type": "yarn", "factor": 2, "mscale": 1}


def pretrained_job(tmp_path, **overrides):
    return case_job(
        tmp_path, stages=[{"name": "a", "steps": 1, "optimizer": {"lr": 0}}], **overrides
    )


def model(**keys):
    return {"model": keys}


def assert_notices(job, *patterns, **options):
    notices = check_job(job, **options).notices
    assert len(notices) == len(patterns), notices
    for notice, pattern in zip(notices, patterns, strict=True):
        assert re.search(pattern, notice), notice


@pytest.mark.parametrize(
    ("base", "changes", "pattern"),
    [
        (QWEN, {"objective": {"router_bias_rate": 0.01}}, "rate = 0.01 has no effect"),
        (QWEN, UNBALANCED, "no load balancing.* set stages.0.objective.balance_loss_weight"),
        (QWEN, model(sliding_window=8), "sliding_window has no effect: model.use_sliding_window"),
        (QWEN, model(use_sliding_window=True, sliding_window=None), "use_sliding_window has no"),
        (QWEN, model(mlp_only_layers=[]), "intermediate_size has no effect: every layer has"),
        (QWEN, model(num_experts=0) | UNBALANCED, "moe_intermediate_size have no effect: no layer"),
        (DEEPSEEK, RING, "ring_of_experts has no effect: the expert-parallel group has one device"),
        (DEEPSEEK, model(use_indexer=False), "indexer_topk have no effect: model.use_indexer is"),
        (DEEPSEEK, model(first_k_dense_replace=2), "topk_group have no effect: no layer has"),
        (DEEPSEEK, model(mlp_layer_types=["sparse", "dense"]), "first_k_dense_replace has no"),
        (DEEPSEEK, model(bos_token_id=0), "bos_token_id = 0 has no effect on training"),
        (DEEPSEEK, model(max_position_embeddings=19), "seq_len = 20 is above .*embeddings = 19"),
        (DEEPSEEK, model(rope_parameters={"beta_fast": 8}), "beta_fast has no effect: rope_type"),
        (DEEPSEEK, model(rope_parameters=YARN), "mscale has no effect: .* with mscale_all_dim"),
    ],
)
def test_an_idle_setting_gets_one_notice(tmp_path, base, changes, pattern):
    assert_notices(moe_job(tmp_path, **merged(base, changes)), pattern)


@pytest.mark.parametrize(
    ("base", "changes"),
    [
        (QWEN, model(use_sliding_window=True, sliding_window=8)),
        (QWEN, {"objective": {"router_bias_rate": 0}}),
        (QWEN, UNBALANCED | {"trainable_parameters_mask": ["self_attn"]}),
        (DEEPSEEK, {"objective": {"router_bias_rate": 0.01}}),
        (DEEPSEEK, merged(RING, {"mesh": {"expert": 2}, "cluster": {"devices_per_host": 2}})),
        (DEEPSEEK, model(max_position_embeddings=20, rope_parameters=YARN | {"mscale_all_dim": 1})),
    ],
)
def test_a_setting_that_acts_gets_none(tmp_path, base, changes):
    assert_notices(moe_job(tmp_path, **merged(base, changes)))


def test_a_model_without_experts_has_no_ring_and_no_router_bias(tmp_path):
    changes = model(first_k_dense_replace=2) | RING | {"objective": {"router_bias_rate": 0.01}}
    patterns = "n_routed_experts", "no router bias", "ring_of_experts has no effect: no layer"
    assert_notices(moe_job(tmp_path, **changes), *patterns)


def test_the_quickstart_gets_none(tmp_path):
    job = shoal.load_job(ROOT / "configs/quickstart.yaml", {"run_dir": tmp_path / "run"})
    assert_notices(job, with_data=False)


def test_a_key_from_the_checkpoint_gets_a_notice_only_when_the_job_sets_it(tmp_path):
    assert_notices(
        pretrained_job(tmp_path, model__rope_scaling=None)
    )  # YaRN's keys stay behind, idle
    yarn_off = {"rope_type": "default", "beta_fast": 32}
    assert_notices(
        pretrained_job(tmp_path, model__rope_parameters=yarn_off), "beta_fast has no effect"
    )
    assert_notices(
        pretrained_job(tmp_path, model__initializer_range=0.02), "initializer_range has no"
    )


def test_a_bos_token_that_the_tokenizer_does_not_add_gets_a_notice_if_the_job_sets_it(tmp_path):
    folder = shutil.copytree(CONFORMANCE / "deepseek-v32/model", tmp_path / "model")
    edit_config(folder, vocab_size=257)
    (tmp_path / "text.txt").write_text("some text " * 50)
    tokens = pretrained_job(tmp_path, model__pretrained=folder)
    on_text = {"model__pretrained": folder, "data__train": tmp_path / "text.txt"}
    assert_notices(tokens, with_weights=False)
    assert_notices(pretrained_job(tmp_path, **on_text), with_weights=False)
    text = pretrained_job(tmp_path, **on_text, model__bos_token_id=0)
    assert_notices(text, "bos_token_id = 0 has no effect on training", with_weights=False)
    (tmp_path / "text.txt").unlink()
    assert_notices(text, with_weights=False, with_data=False)


@pytest.mark.parametrize(
    ("accelerator", "changes", "pattern"),
    [
        ("gpu", {}, None),
        ("gpu", {"data": {"seq_len": 100}}, "dense attention falls back.* a multiple of 64"),
        ("gpu", model(moe_intermediate_size=8), "the experts fall back.* a multiple of 64"),
        ("tpu", {}, None),
        ("tpu", {"mesh": {"context": 2}}, "dense attention falls back.* a multiple of 256"),
        ("tpu", {"mesh": {"context": 2}, "data": {"seq_len": 512}}, None),
    ],
)
def test_a_fallback_to_a_slower_kernel_is_announced(tmp_path, accelerator, changes, pattern):
    sizes = {"hidden_size": 64, "moe_intermediate_size": 64, "dtype": "bfloat16"}
    cluster = {"type": "v5p", "topology": "2x2x1"} if accelerator == "tpu" else {}
    settings = merged(QWEN, model(**sizes) | {"data": {"seq_len": 128}})
    job = moe_job(
        tmp_path, cluster=cluster | {"accelerator": accelerator}, **merged(settings, changes)
    )
    found = [notice for notice in check_job(job).notices if "portable kernel" in notice]
    assert [bool(re.search(pattern, notice)) for notice in found] == [True] * bool(pattern)


@pytest.mark.parametrize(
    ("changes", "needs"),
    [
        ({}, None),
        ({"indexer_topk": 60}, "top-k to be a multiple of 64"),
        ({"kv_lora_rank": 48}, "powers of two as kv_lora_rank"),
        ({"num_attention_heads": 8}, "a multiple of 16 heads"),
    ],
)
def test_a_fallback_from_the_gpus_sparse_attention_is_announced(tmp_path, changes, needs):
    sizes = {"num_attention_heads": 16, "kv_lora_rank": 32, "qk_rope_head_dim": 16}
    others = {"dtype": "bfloat16", "indexer_topk": 64, "indexer_head_dim": 32}
    job = moe_job(
        tmp_path,
        model=sizes | others | changes,
        data={"seq_len": 512},
        objective={"indexer_sparse_training": True},
        cluster={"accelerator": "gpu"},
    )
    found = [notice for notice in check_job(job).notices if "sparse attention falls" in notice]
    assert [needs in notice for notice in found] == [True] * bool(needs)
