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
from shoal_trainers.lm.architecture import ModelConfig
from shoal_trainers.lm.families import FAMILIES
from shoal_trainers.lm.hf.names import layer_of, tensor_names
from shoal_trainers.lm.roles import Role, Roles


def export(
    config: ModelConfig,
    roles: Roles,
    model: Mapping[str, StoredArray],
    end_token: int | None,
    folder: Path,
    dtype: str | None,
) -> None:
    """Writes the weights and `config.json`. The tokenizer's files are in `folder` already."""
    dtype = dtype or config.param_dtype
    settings = config_json(config) | {"dtype": dtype, "torch_dtype": dtype}
    if end_token is None and (folder / tokenizers.FILES[0]).exists():
        end_token = tokenizers.HubTokenizer(str(folder.absolute())).end_token
    settings |= {} if end_token is None else {"eos_token_id": end_token}
    tensors = [*_tensors(config, roles, model, jnp.dtype(dtype))]
    write_shards(folder, sorted(tensors, key=lambda t: layer_of(t.name) or 0), SHARD_BYTES)
    # This is written last, so that an interrupted export does not load.
    (folder / "config.json").write_text(json.dumps(settings, indent=2, sort_keys=True) + "\n")


def config_json(config: ModelConfig) -> dict[str, Any]:
    settings = config.model_dump(mode="json", exclude={"pretrained", "param_dtype"})
    settings = FAMILIES[config.model_type].export_settings(config, settings)

    # RoPE is written in both spellings, since servers and older transformers read the old one.
    rope = config.rope_parameters.model_dump(exclude_none=True)
    if rope["rope_type"] == "default":
        rope = {key: rope[key] for key in ("rope_type", "rope_theta")}
    else:
        rope.setdefault("original_max_position_embeddings", config.max_position_embeddings)
        factor = config.max_position_embeddings / rope["original_max_position_embeddings"]
        rope.setdefault("factor", factor)
        settings["rope_scaling"] = rope | {"type": rope["rope_type"]}
    return settings | {
        "rope_parameters": rope,
        "rope_theta": rope["rope_theta"],
        "hidden_act": "silu",
    }


def _tensors(
    config: ModelConfig, roles: Roles, model: Mapping[str, StoredArray], dtype: np.dtype
) -> Iterator[Pending]:
    for path, array in model.items():
        stored_as = np.dtype(np.float32) if roles[path] is Role.ROUTER_BIAS else dtype
        for index, name in np.ndenumerate(tensor_names(path, roles[path], config)):
            read = partial(map, array.read, [index])
            yield Pending(name, array.shape[len(index) :], stored_as, read)
    for name, shape in FAMILIES[config.model_type].empty_tensors(config).items():
        yield Pending(name, shape, dtype, read=list)
