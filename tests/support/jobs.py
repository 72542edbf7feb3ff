"""Small jobs to build tests from."""

import re
from pathlib import Path

import shoal
from shoal.job.overrides import merged

ROOT = Path(__file__).parents[2]
CONFORMANCE = ROOT / "tests/conformance"

TINY_MODEL = {
    "vocab_size": 257,
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "first_k_dense_replace": 0,
    "intermediate_size": 24,
    "num_attention_heads": 2,
    "q_lora_rank": 12,
    "kv_lora_rank": 8,
    "qk_nope_head_dim": 6,
    "qk_rope_head_dim": 4,
    "v_head_dim": 6,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 8,
    "n_group": 2,
    "topk_group": 1,
    "indexer_n_heads": 8,
    "indexer_head_dim": 8,
    "indexer_topk": 6,
    "initializer_range": 0.3,
}
TINY_QWEN = {
    "model_type": "qwen3_moe",
    "vocab_size": 257,
    "hidden_size": 16,
    "num_hidden_layers": 3,
    "mlp_only_layers": [0],
    "intermediate_size": 24,
    "num_attention_heads": 12,
    "num_key_value_heads": 3,
    "head_dim": 4,
    "attention_bias": True,
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 8,
    "initializer_range": 0.3,
}
TINY_GLM4 = {
    key: value
    for key, value in TINY_MODEL.items()
    if not re.search("lora_rank|(qk_|^v_).*dim", key)
} | {"model_type": "glm4_moe", "num_attention_heads": 6, "num_key_value_heads": 3, "head_dim": 8}
_TINY_MODELS = {"qwen3_moe": TINY_QWEN, "glm4_moe": TINY_GLM4}
TINY_LLAMA = {
    "model_type": "llama",
    "vocab_size": 257,
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "intermediate_size": 24,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 4,
}
ENDLESS = [{"name": "only", "steps": 1_000_000}]
DENSE = {"indexer_sparse_training": False, "indexer_loss_weight": 0}
WARMUP = {
    "trainable_parameters_mask": [".*indexer.*"],
    "objective": {"lm_loss_weight": 0, "indexer_sparse_training": False},
}


def moe_job(folder, **changes):
    base = {
        "name": "tiny",
        "run_dir": folder / "run",
        "model": _TINY_MODELS.get(changes.get("model", {}).get("model_type"), TINY_MODEL),
        "data": {"train": "sample:random-tokens", "seq_len": 20, "batch_size": 4},
        "optimizer": {"lr": 1e-2},
        "stages": [{"name": "only", "steps": 4}],
    }
    return shoal.Job(**merged(base, changes))


def toy_job(folder, **changes):
    base = {
        "name": "toy",
        "trainer": "support.trainers:Toy",
        "run_dir": folder / "run",
        "data": {"batch_size": 6, "seq_len": 1},
        "optimizer": {"lr": 0.05},
        "checkpoint": {"every_steps": 5, "snapshot_every_steps": None},
        "stages": [{"name": "only", "steps": 20}],
    }
    return shoal.Job(**merged(base, changes))


def save(job, path=None):
    """JSON is YAML."""
    path = path or Path(job.run_dir).with_suffix(".yaml")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(job.model_dump_json())
    return path
