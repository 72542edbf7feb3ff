"""Writes a model as a folder that transformers loads."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from shoal.checkpoint.reader import StoredArray
from shoal.checkpoint.safetensors import SHARD_BYTES, Pending, write_shards
from shoal.data import tokenizers
from shoal_trainers.lm.architecture import INDEXER_SPELLINGS, ModelConfig
from shoal_trainers.lm.families import FAMILIES
from shoal_trainers.lm.hf.names import Slot, layer_of, mtp_copies, slots
from shoal_trainers.lm.roles import Role, Roles, adapted_weight, adapter_paths


def export(
    config: ModelConfig,
    roles: Roles,
    model: Mapping[str, StoredArray],
    end_token: int | None,
    folder: Path,
    dtype: str | None,
) -> None:
    """Writes the weights, with any adapters merged, and `config.json` beside the tokenizer."""
    dtype = dtype or config.param_dtype
    settings = config_json(config) | {"dtype": dtype, "torch_dtype": dtype}
    if end_token is None and (folder / tokenizers.FILES[0]).exists():
        end_token = tokenizers.HubTokenizer(str(folder.absolute())).end_token
    # A single end token gives way to the one that was trained. A list tells when to stop writing.
    ends = list(config.end_tokens if config.other_eos_token_ids or end_token is None else ())
    ends += [] if end_token is None or end_token in ends else [end_token]
    settings |= {"eos_token_id": ends if len(ends) > 1 else next(iter(ends), None)}
    tensors = [*_tensors(config, roles, model, jnp.dtype(dtype))]
    write_shards(folder, sorted(tensors, key=lambda t: layer_of(t.name) or 0), SHARD_BYTES)
    # This is written last, so that an interrupted export does not load.
    (folder / "config.json").write_text(json.dumps(settings, indent=2, sort_keys=True) + "\n")


def config_json(config: ModelConfig) -> dict[str, Any]:
    ours = {"pretrained", "param_dtype", "lora", "other_eos_token_ids", "use_indexer"}
    settings = config.model_dump(mode="json", exclude=ours | {*INDEXER_SPELLINGS.values()})
    if indexer := config.indexer:
        sizes = indexer.num_heads, indexer.head_dim, indexer.topk
        settings |= {"use_indexer": True} | dict(zip(INDEXER_SPELLINGS, sizes, strict=True))
    settings = FAMILIES[config.model_type].export_settings(config, settings)

    # RoPE is written in both spellings, since servers and older transformers read the old one.
    rope = _rope_parameters(config)
    if rope["rope_type"] != "default":
        settings["rope_scaling"] = rope | {"type": rope["rope_type"]}
    return settings | {
        "rope_parameters": rope,
        "rope_theta": rope["rope_theta"],
        "hidden_act": "silu",
    }


def _rope_parameters(config: ModelConfig) -> dict[str, Any]:
    block, longest = config.rope_parameters, config.max_position_embeddings
    if block.rope_type == "default":
        return block.model_dump(include={"rope_type", "rope_theta"})
    idle = {key for keys, _ in block.idle_keys() for key in keys}
    rope = block.model_dump(exclude_none=True, exclude=idle)
    if block.rope_type in ("yarn", "llama3"):
        original = rope.setdefault("original_max_position_embeddings", longest)
        rope.setdefault("factor", longest / original)
    return rope


def _tensors(
    config: ModelConfig, roles: Roles, model: Mapping[str, StoredArray], dtype: np.dtype
) -> Iterator[Pending]:
    def read(path: str, index: tuple[int, ...]) -> np.ndarray:
        weight, (a, b) = model[path].read(index), adapter_paths(path)
        if not (config.lora and a in model):
            return weight
        update = model[b].read(index) @ model[a].read(index)
        return weight.astype(np.float32) + config.lora.scale * update

    parts: dict[str, list[tuple[Slot, str, tuple[int, ...]]]] = defaultdict(list)
    for path in (path for path in model if not adapted_weight(path)):
        for index, slot in np.ndenumerate(slots(path, roles[path], model[path].shape, config)):
            parts[slot.tensor].append((slot, path, index))
    for stack in (stack for stack in config.stacks if stack.mtp):  # servers such as vLLM read them
        for name, path in mtp_copies(stack.layers.start, config).items():
            parts[name].append((Slot(name, model[path].shape), path, ()))
    for name, in_tensor in parts.items():
        places, paths, indices = zip(*sorted(in_tensor), strict=True)
        stored_as = np.dtype(np.float32) if roles[paths[0]] is Role.ROUTER_BIAS else dtype
        yield Pending(name, places[0].shape, stored_as, partial(map, read, paths, indices))
    for name, shape in FAMILIES[config.model_type].empty_tensors(config).items():
        yield Pending(name, shape, dtype, read=list)
