"""Writes a model as a folder that transformers loads."""

import json
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from shoal.checkpoint.reader import StoredArray
from shoal.checkpoint.safetensors import SHARD_BYTES, Pending, write_shards
from shoal.data import tokenizers
from shoal.errors import JobError
from shoal_trainers.lm.config import DeepseekConfig, ModelConfig
from shoal_trainers.lm.hf.config import RENAMED
from shoal_trainers.lm.hf.names import layer_of, tensor_names
from shoal_trainers.lm.model import router

_CLASSES = {
    "deepseek_v32": "DeepseekV32ForCausalLM",
    "deepseek_v3": "DeepseekV3ForCausalLM",
    "qwen3_moe": "Qwen3MoeForCausalLM",
}


def export(
    config: ModelConfig,
    model: Mapping[str, StoredArray],
    end_token: int | None,
    folder: Path,
    dtype: str | None,
) -> None:
    """`folder` has the tokenizer already."""
    dtype = dtype or config.param_dtype
    settings = _settings(config) | {"dtype": dtype, "torch_dtype": dtype}
    if end_token is None and (folder / tokenizers.FILES[0]).exists():
        end_token = tokenizers.HubTokenizer(str(folder.absolute())).end_token
    settings |= {} if end_token is None else {"eos_token_id": end_token}
    tensors = [
        *_tensors(config, model, jnp.dtype(dtype)),
        *_empty_tensors(config, jnp.dtype(dtype)),
    ]
    write_shards(folder, sorted(tensors, key=lambda t: layer_of(t.name) or 0), SHARD_BYTES)
    # Last, so that an export which was cut off does not load.
    (folder / "config.json").write_text(json.dumps(settings, indent=2, sort_keys=True) + "\n")


def _tensors(
    config: ModelConfig, model: Mapping[str, StoredArray], dtype: np.dtype
) -> Iterator[Pending]:
    for path, array in model.items():
        kept = np.dtype(np.float32) if path.endswith(router.BIAS) else dtype
        for index, name in np.ndenumerate(tensor_names(path, config)):
            yield Pending(name, array.shape[len(index) :], kept, partial(map, array.read, [index]))


def _empty_tensors(config: ModelConfig, dtype: np.dtype) -> Iterator[Pending]:
    """Where there are no shared experts, transformers expects some of no width."""
    if isinstance(config, DeepseekConfig) and not config.n_shared_experts:
        wide = (0, config.hidden_size)
        for layer in np.flatnonzero(config.routed_layers):
            for matrix, shape in {"gate": wide, "up": wide, "down": wide[::-1]}.items():
                name = f"model.layers.{layer}.mlp.shared_experts.{matrix}_proj.weight"
                yield Pending(name, shape, dtype, read=list)


def _settings(config: ModelConfig) -> dict[str, Any]:
    settings = config.model_dump(mode="json", exclude={"pretrained", "param_dtype"})
    if isinstance(config, DeepseekConfig):
        settings = _as_deepseek(config, settings)
    else:
        settings["head_dim"] = config.rope_dim

    # In both spellings, since servers and older releases of transformers read the old one.
    rope = config.rope_parameters.model_dump(exclude_none=True)
    if rope["rope_type"] == "default":
        rope = {key: rope[key] for key in ("rope_type", "rope_theta")}
    else:
        rope.setdefault("original_max_position_embeddings", config.max_position_embeddings)
        stretch = config.max_position_embeddings / rope["original_max_position_embeddings"]
        rope.setdefault("factor", stretch)
        settings["rope_scaling"] = rope | {"type": rope["rope_type"]}
    settings |= {"rope_parameters": rope, "rope_theta": rope["rope_theta"], "hidden_act": "silu"}
    return settings | {"architectures": [_CLASSES[settings["model_type"]]]}


def _as_deepseek(config: DeepseekConfig, settings: dict[str, Any]) -> dict[str, Any]:
    """The indexer decides the family. transformers knows Kimi K2 as `deepseek_v3`."""
    indexer = {theirs: settings.pop(ours) for theirs, ours in RENAMED.items()}
    routed = config.routed_layers
    del settings["use_indexer"], settings["mlp_layer_types"]
    settings |= {
        "first_k_dense_replace": [*routed, True].index(True),
        "num_key_value_heads": config.num_attention_heads,
        "num_nextn_predict_layers": 0,
        "scoring_func": "sigmoid",
        "topk_method": "noaux_tc",
    }
    if config.use_indexer:
        kinds = ["sparse" if is_routed else "dense" for is_routed in routed]
        return settings | indexer | {"model_type": "deepseek_v32", "mlp_layer_types": kinds}
    if routed != sorted(routed):
        raise JobError(
            f"model.mlp_layer_types = {list(config.mlp_layer_types or ())}: without an indexer "
            "the format has no way to say that a dense layer follows a sparse one"
        )
    return settings | {"model_type": "deepseek_v3"}
