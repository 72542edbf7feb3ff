"""Reads a model's settings from the job and from its pretrained checkpoint's `config.json`."""

import itertools
from typing import Any

from pydantic import ValidationError

from shoal.errors import JobError
from shoal.job.limits import check_extent
from shoal.job.overrides import merged
from shoal.job.section import explanation, problem
from shoal.pretrained.pins import repository
from shoal_trainers.lm.architecture import INDEXER_SPELLINGS, ModelConfig
from shoal_trainers.lm.families import DEFAULT_MODEL_TYPE, FAMILIES
from shoal_trainers.lm.families.base import Family, Settings
from shoal_trainers.lm.hf.quantization import fp8_block_size
from shoal_trainers.lm.limits import MAX_MTP_MODULES

KEY = "model.pretrained"

# These change the mathematics. Unless a family has the key, only the value here is implemented.
_FIXED = {
    "hidden_act": "silu",
    "attention_dropout": 0,
    "mlp_bias": False,
    "use_sliding_window": False,
    "sliding_window": None,
    "clip_qkv": None,
    "rope_interleaved": False,
    "moe_layer_freq": 1,
    "partial_rotary_factor": 1,
    "attn_logit_softcapping": None,
    "final_logit_softcapping": None,
}
_ATTENTION_KINDS = {"full_attention", "indexed_attention", "deepseek_sparse_attention"}
# These describe the files or inference, follow from other keys, or belong to the objective.
_IGNORED = {
    *("architectures", "auto_map", "torch_dtype", "transformers_version", "quantization_config"),
    *("use_cache", "ep_size", "pretraining_tp", "num_mtp_layers"),
    *("head_dim", "qk_head_dim", "max_window_layers", "is_llama_config", "transformers.js_config"),
    *("aux_loss_alpha", "seq_aux", "router_aux_loss_coef", "output_router_logits"),
}
_MTP_KEY = "num_nextn_predict_layers"
_MTP_TENSORS = ("eh_proj", "shared_head.norm", "input_layernorm")
_PER_LAYER = ("layer_types", "mlp_layer_types", "indexer_types", "index_topk_pattern")
_OLD_ROPE = ("rope_scaling", "rope_theta", "original_max_position_embeddings")


def parse_model(given: Settings) -> ModelConfig:
    """Parses the job's `model` block, laid over the settings of any pretrained checkpoint."""
    pretrained = given.get("pretrained")
    published = _published(pretrained) if isinstance(pretrained, str) else {}
    model_type = (published | given).get("model_type", DEFAULT_MODEL_TYPE)
    if not (isinstance(model_type, str) and model_type in FAMILIES):
        raise problem("model_type", model_type, f"should be one of {', '.join(FAMILIES)}")
    family = FAMILIES[model_type]
    published, given = _from_hf(published, family), _normalized(given, family)
    for key in family.supersedes.keys() & given.keys():
        published.pop(family.supersedes[key], None)
    if isinstance(pretrained, str) and _MTP_KEY not in given:
        is_whole = given.get("num_hidden_layers") in (None, published.get("num_hidden_layers"))
        published[_MTP_KEY] = stored_mtp_modules(str(pretrained)) if is_whole else 0
    if type(depth := given.get("num_hidden_layers")) is int:  # a job may keep the first layers
        lists = (key for key in _PER_LAYER if isinstance(published.get(key), list | str))
        published |= {key: published[key][:depth] for key in lists}
    fixed = _check_fixed(published | given, family)
    inherited = {
        key: value for key, value in published.items() if key in family.config.model_fields
    }
    settings = merged(inherited, {key: value for key, value in given.items() if key not in fixed})
    inherited_keys = _dotted_keys(inherited) - _dotted_keys(given)
    try:
        config: ModelConfig = family.config.model_validate(
            merged(family.model_types[model_type], settings), context=inherited_keys
        )
    except ValidationError as error:
        # The user would look in vain for such a key in the job.
        if all(".".join(map(str, each["loc"])) in inherited_keys for each in error.errors()):
            mistakes = explanation(error, {key: f"model.{key}" for key in inherited})
            raise JobError(f"{mistakes} (from the config.json of {KEY} = {pretrained!r})") from None
        raise
    _check_layer_types((published | given).get("layer_types"), config)
    return config


def stored_mtp_modules(pretrained: str) -> int:
    """Counts the MTP modules in a checkpoint. Many a `config.json` names some that it lacks."""
    files = repository(KEY, pretrained)
    config = files.config()
    first = config.get("num_hidden_layers")
    named = config.get(_MTP_KEY, config.get("num_mtp_layers"))
    if not (type(first) is int and type(named) is int):
        return 0

    def is_stored(layer: int) -> bool:
        return all(files.has_tensor(f"model.layers.{layer}.{name}.weight") for name in _MTP_TENSORS)

    layers = range(first, first + min(named, MAX_MTP_MODULES))
    return named if files.run else len([*itertools.takewhile(is_stored, layers)])


def unknown_keys(pretrained: str, model_type: str) -> list[str]:
    """Returns the keys of a checkpoint's config that Shoal does not know."""
    family = FAMILIES[model_type]
    published = _from_hf(_published(pretrained), family)
    known = {*family.config.model_fields, *_IGNORED, *_check_fixed({}, family)}
    return [
        k for k, value in published.items() if not (value is None or k in known or k[:1] == "_")
    ]


def _published(pretrained: str) -> Settings:
    files = repository(KEY, pretrained)
    if "model_type" not in (config := files.config()) and files.run:
        trainer = files.run.launch.job["trainer"]
        raise JobError(f"{files.about} is a run of trainer {trainer}, not of a language model")
    check_extent(config, KEY)
    fp8_block_size(files)  # refuses other quantisations
    # Precision is each job's own choice.
    return {key: value for key, value in config.items() if key not in ("dtype", "param_dtype")}


def _from_hf(config: Settings, family: Family) -> Settings:
    return _normalized({INDEXER_SPELLINGS.get(k, k): v for k, v in config.items()}, family)


def _normalized(config: Settings, family: Family) -> Settings:
    """Gives each setting one place, where transformers allows it several."""
    normalized = {key: value for key, value in config.items() if key not in _OLD_ROPE}
    for alias, key in family.aliases.items():
        if alias in config and normalized.setdefault(key, value := normalized.pop(alias)) != value:
            raise problem(alias, value, f"{key} is also given as {normalized[key]}; keep one")
    if "eos_token_id" in config:
        ends = config["eos_token_id"]
        first, *others = (ends or [None]) if isinstance(ends, list | tuple) else [ends]
        normalized = {"other_eos_token_ids": others} | normalized | {"eos_token_id": first}
    rope = _rope(config)
    if "partial_rotary_factor" in rope:  # it wins in transformers too
        normalized["partial_rotary_factor"] = rope.pop("partial_rotary_factor")
    return normalized | {"rope_parameters": rope}


def _dotted_keys(settings: Settings) -> set[str]:
    return {*settings, *(f"rope_parameters.{key}" for key in settings["rope_parameters"])}


def _check_fixed(config: Settings, family: Family) -> set[str]:
    """Refuses values that are not implemented. Returns the known keys that the family lacks."""
    own, fixed = family.config.model_fields, _FIXED | family.fixed_keys(config)
    for key, only in fixed.items():
        if key not in own and config.get(key) not in (None, only):
            remedy = f"only {only} is implemented" if only else "this is not implemented"
            if having := [name for name, f in FAMILIES.items() if key in f.config.model_fields]:
                remedy += f" in this family; the key belongs to {', '.join(having)}"
            raise problem(key, config[key], remedy)
    return {*fixed, "layer_types"} - own.keys()


def _check_layer_types(kinds: Any, config: ModelConfig) -> None:
    """Any `config.json` may list its layers' kinds, which must be those that the model has."""
    if not kinds:
        return
    allowed = [{"sliding_attention"} if w else _ATTENTION_KINDS for w in config.sliding_windows]
    listed = kinds if isinstance(kinds, list | tuple) else [kinds]
    if any(str(kind) not in names for kind, names in zip(listed, itertools.cycle(allowed))):
        remedy = "only the family's own attention, in every layer, is implemented"
        raise problem("layer_types", kinds, remedy)


def _rope(config: Settings) -> Settings:
    blocks = {key: config.get(key) or {} for key in ("rope_parameters", "rope_scaling")}
    rope: Settings = {}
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
    if rope.get("rope_type") == "default":
        rope.setdefault("factor", None)  # so that a job can switch a checkpoint's YaRN off
    if length := config.get("original_max_position_embeddings"):  # it wins in transformers too
        rope["original_max_position_embeddings"] = length
    return rope
