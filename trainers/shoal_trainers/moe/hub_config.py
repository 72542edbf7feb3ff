"""Model settings in Hugging Face's spelling, from `config.json` and from the job."""

from collections.abc import Collection
from typing import Any

from shoal.data.hub import local_path, read_json
from shoal.errors import JobError
from shoal.job.section import problem
from shoal.job.tree import merged

RENAMED = {
    "index_n_heads": "indexer_n_heads",
    "index_head_dim": "indexer_head_dim",
    "index_topk": "indexer_topk",
}

# Settings that change the mathematics, each with the one value that the model implements.
_FIXED = {
    "hidden_act": "silu",
    "attention_dropout": 0,
    "mlp_bias": False,
    "moe_layer_freq": 1,
    "quantization_config": None,
    "rope_interleave": True,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
}
_OLD_ROPE = ("rope_scaling", "rope_theta")


def resolve(given: dict[str, Any], fields: Collection[str]) -> dict[str, Any]:
    """The job's `model` block laid over its pretrained checkpoint's settings."""
    settings = _normalised(given)
    if isinstance(pretrained := given.get("pretrained"), str):
        published = _published(pretrained, fields)
        if "first_k_dense_replace" in given:
            published.pop("mlp_layer_types", None)  # which would win over it
        settings = merged(published, settings)
    return {"use_indexer": settings.get("model_type", "deepseek_v32") == "deepseek_v32"} | settings


def _published(pretrained: str, fields: Collection[str]) -> dict[str, Any]:
    path = local_path("model.pretrained", pretrained, ["config.json"]) / "config.json"
    if not path.is_file():
        raise JobError(
            f"model.pretrained = {pretrained!r}: no config.json there; "
            "name a folder in Hugging Face format"
        )
    config = {RENAMED.get(key, key): value for key, value in _normalised(read_json(path)).items()}
    config.pop("dtype", None)  # there it is the stored type; here, the compute type
    if isinstance(ends := config.get("eos_token_id"), list):
        config["eos_token_id"] = next(iter(ends), None)
    return {key: value for key, value in config.items() if key in fields}


def _normalised(config: dict[str, Any]) -> dict[str, Any]:
    """Without the settings that have one possible value, and with RoPE's in one block."""
    fixed = _FIXED | {"num_key_value_heads": config.get("num_attention_heads")}
    for key, only in fixed.items():
        if config.get(key) not in (None, only):
            remedy = f"only {only} is implemented" if only else "this is not implemented"
            raise problem(key, config[key], remedy)
    kept = {key: value for key, value in config.items() if key not in (*fixed, *_OLD_ROPE)}
    return kept | {"rope_parameters": _rope(config)}


def _rope(config: dict[str, Any]) -> dict[str, Any]:
    blocks = {key: config.get(key) or {} for key in ("rope_parameters", "rope_scaling")}
    rope: dict[str, Any] = {}
    if "rope_scaling" in config and not any(blocks.values()):
        rope = {"rope_type": "default", "factor": None}  # switches a checkpoint's YaRN off
    for source, block in (
        blocks | {"rope_theta": {"rope_theta": config.get("rope_theta")}}
    ).items():
        if not isinstance(block, dict):
            raise problem(source, block, "should be a block of key: value pairs")
        for spelled, value in block.items():
            key = "rope_type" if spelled == "type" else spelled
            if value is not None and rope.setdefault(key, value) != value:
                raise problem(
                    source, config[source], f"{key} is also given as {rope[key]}; keep one"
                )
    return rope
