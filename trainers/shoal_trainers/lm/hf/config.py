"""Model settings in Hugging Face's spelling, from `config.json` and from the job."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from shoal.checkpoint.reader import StoredRun
from shoal.data.hub import local_path, read_json
from shoal.errors import JobError
from shoal.job.overrides import merged
from shoal.job.section import problem
from shoal.storage.bucket import SCHEMES
from shoal.storage.paths import as_path

KEY = "model.pretrained"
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
    "partial_rotary_factor": 1,
    "attn_logit_softcapping": None,
    "final_logit_softcapping": None,
}
_FIXED_IN_DEEPSEEK = {
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "use_sliding_window": False,
    "sliding_window": None,
}
_FIXED_IN_QWEN = {
    "scoring_func": "softmax",
    "use_qk_norm": True,
    "qkv_bias": False,
    "shared_expert_intermediate_size": 0,
    "n_shared_experts": 0,
}
_ATTENTION_KINDS = {"full_attention", "indexed_attention", "deepseek_sparse_attention"}
# About the files or about inference, implied by other keys, or the objective's business.
_NO_SETTINGS = {
    *("architectures", "auto_map", "torch_dtype", "transformers_version", "quantization_config"),
    *("use_cache", "ep_size", "pretraining_tp", "num_nextn_predict_layers", "num_mtp_layers"),
    *("head_dim", "qk_head_dim", "max_window_layers"),
    *("aux_loss_alpha", "seq_aux", "router_aux_loss_coef", "output_router_logits"),
}
_OLD_ROPE = ("rope_scaling", "rope_theta", "original_max_position_embeddings")


def resolve(given: dict[str, Any], families: Mapping[str, Collection[str]]) -> dict[str, Any]:
    """The job's `model` block laid over its pretrained checkpoint's settings.

    `families` has the keys of each `model_type`.
    """
    pretrained = given.get("pretrained")
    published = _published(pretrained) if isinstance(pretrained, str) else {}
    family = (published | given).get("model_type", "deepseek_v32")
    if not (isinstance(family, str) and family in families):
        raise problem("model_type", family, f"should be one of {', '.join(families)}")
    published, given = _respelled(published, family), _respelled(given, family)
    if "first_k_dense_replace" in given:
        published.pop("mlp_layer_types", None)  # which would win over it
    checked = _check_fixed(published | given, family)
    inherited = {key: value for key, value in published.items() if key in families[family]}
    return merged(inherited, {key: value for key, value in given.items() if key not in checked})


def stored_run(pretrained: str) -> StoredRun | None:
    is_place = Path(pretrained).is_absolute() or pretrained.startswith(SCHEMES)
    return StoredRun.at(KEY, as_path(pretrained)) if is_place else None


def unknown_keys(pretrained: str, family: str, fields: Collection[str]) -> list[str]:
    """Those of a checkpoint's settings that mean nothing here."""
    known = {*fields, *_NO_SETTINGS, *_fixed(family), "layer_types", "num_key_value_heads"}
    published = _respelled(_published(pretrained), family)
    return [
        k for k, value in published.items() if not (value is None or k in known or k[:1] == "_")
    ]


def block_size(config: Mapping[str, Any]) -> tuple[int, int] | None:
    """Of the FP8 blocks that share a scale. None if a whole tensor does, or there is no FP8."""
    if not (scheme := config.get("quantization_config")):
        return None
    if isinstance(scheme, dict) and scheme.get("quant_method") == "fp8":
        match scheme.get("weight_block_size"):
            case None:
                return None
            case [int(rows), int(columns)] if min(rows, columns) > 0:
                return rows, columns
    remedy = "only quant_method fp8, with a weight_block_size of two numbers, is implemented"
    raise problem("quantization_config", scheme, remedy)


def _published(pretrained: str) -> dict[str, Any]:
    if run := stored_run(pretrained):
        if "model_type" not in (config := dict(run.launch.model)):
            raise JobError(
                f"{run.about} is a run of trainer {run.launch.job['trainer']}, not of moe"
            )
    elif (file := local_path(KEY, pretrained, ["config.json"]) / "config.json").is_file():
        config = {RENAMED.get(key, key): value for key, value in read_json(file).items()}
    else:
        raise JobError(
            f"{KEY} = {pretrained!r}: no config.json there; "
            "name a folder in Hugging Face format, or a Shoal run"
        )
    block_size(config)
    if isinstance(ends := config.get("eos_token_id"), list):
        config["eos_token_id"] = next(iter(ends), None)
    # Precision is each job's own choice.
    return {key: value for key, value in config.items() if key not in ("dtype", "param_dtype")}


def _respelled(config: dict[str, Any], family: str) -> dict[str, Any]:
    """With RoPE's settings in one block, and the family's own name for the number of experts."""
    experts = "num_experts" if family == "qwen3_moe" else "n_routed_experts"
    respelled = {key: value for key, value in config.items() if key not in _OLD_ROPE}
    for alias in sorted({"num_experts", "num_local_experts"} & config.keys() - {experts}):
        if respelled.setdefault(experts, count := respelled.pop(alias)) != count:
            raise problem(
                alias, count, f"{experts} is also given as {respelled[experts]}; keep one"
            )
    return respelled | {"rope_parameters": _rope(config)}


def _fixed(family: str) -> dict[str, Any]:
    return _FIXED | (_FIXED_IN_QWEN if family == "qwen3_moe" else _FIXED_IN_DEEPSEEK)


def _check_fixed(config: dict[str, Any], family: str) -> set[str]:
    """Returns the keys that it has dealt with."""
    fixed = _fixed(family)
    if family != "qwen3_moe":
        fixed["num_key_value_heads"] = config.get("num_attention_heads", 128)
    for key, only in fixed.items():
        if config.get(key) not in (None, only):
            remedy = f"only {only} is implemented" if only else "this is not implemented"
            raise problem(key, config[key], remedy)
    kinds = config.get("layer_types") or []
    distinct = set(map(str, kinds)) if isinstance(kinds, list) else {str(kinds)}
    allowed = {"sliding_attention"} if config.get("use_sliding_window") else _ATTENTION_KINDS
    if len(distinct) > 1 or distinct - allowed:
        remedy = "only the family's own attention, in every layer, is implemented"
        raise problem("layer_types", kinds, remedy)
    return {*fixed, "layer_types"}


def _rope(config: dict[str, Any]) -> dict[str, Any]:
    blocks = {key: config.get(key) or {} for key in ("rope_parameters", "rope_scaling")}
    rope: dict[str, Any] = {}
    if config.keys() & blocks.keys() and all(config.get(key) is None for key in blocks):
        rope["rope_type"] = "default"
    blocks["rope_theta"] = {"rope_theta": config.get("rope_theta")}
    for source, block in blocks.items():
        if not isinstance(block, dict):
            raise problem(source, block, "should be a block of key: value pairs")
        for spelled, value in block.items():
            key = "rope_type" if spelled == "type" else spelled
            if value is not None and rope.setdefault(key, value) != value:
                raise problem(
                    source, config[source], f"{key} is also given as {rope[key]}; keep one"
                )
    if (share := rope.pop("partial_rotary_factor", 1)) != 1:
        raise problem("rope_parameters.partial_rotary_factor", share, "only 1 is implemented")
    if rope.get("rope_type") == "default":
        rope.setdefault("factor", None)  # so that a job can switch a checkpoint's YaRN off
    if length := config.get("original_max_position_embeddings"):  # wins, as in transformers
        rope["original_max_position_embeddings"] = length
    return rope
