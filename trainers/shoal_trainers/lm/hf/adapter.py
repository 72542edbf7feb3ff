"""Writes a model's LoRA adapters as a folder that PEFT loads."""

import json
import warnings
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from shoal.checkpoint.reader import StoredArray
from shoal.checkpoint.safetensors import Pending, write_file
from shoal.errors import JobError
from shoal_trainers.lm.architecture import ModelConfig
from shoal_trainers.lm.families import FAMILIES
from shoal_trainers.lm.hf.names import is_target, module_of, tensor_names
from shoal_trainers.lm.model_blocks import ALL_LINEAR, Lora
from shoal_trainers.lm.roles import EXPERT_ROLES, Roles, adapted_weight, adapter_paths

_PREFIX = "base_model.model."
# In transformers each of these parameters holds all the experts, with the matrices stacked by row.
_EXPERT_PARAMETERS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


def export_adapter(
    config: ModelConfig,
    roles: Roles,
    model: Mapping[str, StoredArray],
    folder: Path,
    dtype: str | None,
    base: str | None,
) -> None:
    if not (config.lora and base):
        lacks = "model.pretrained, for adapters to apply to" if config.lora else "model.lora"
        raise JobError(f"the run has no {lacks}; leave out --adapter to export the whole model")
    if config.indexer:
        warnings.warn(
            "an adapter holds no indexer; if the run added or trained one, leave out --adapter",
            stacklevel=2,
        )
    factors = [path for path in model if adapted_weight(path)]
    plain = [path for path in factors if roles[path] not in EXPERT_ROLES]
    fused = _adapted_expert_parameters({module_of(path) for path in factors})
    stored_as = jnp.dtype(dtype or "float32")
    tensors = [
        Pending(_PREFIX + name, array.shape[1:], stored_as, partial(map, array.read, [index]))
        for path, array in ((path, model[path]) for path in plain)
        for index, name in np.ndenumerate(tensor_names(path, roles[path], config))
    ]
    for name, values in _expert_factors(config, model, fused):
        tensors.append(Pending(_PREFIX + name, values.shape, stored_as, partial(iter, [values])))
    write_file(folder / "adapter_model.safetensors", tensors)
    settings = _settings(config.lora, base, sorted(set(map(module_of, plain))), fused)
    # This is written last, so that an interrupted export does not load.
    (folder / "adapter_config.json").write_text(json.dumps(settings, indent=2) + "\n")


def _settings(lora: Lora, base: str, modules: list[str], fused: Sequence[str]) -> dict[str, Any]:
    targets = [target for target in lora.targets if is_target(target, modules)]
    if ALL_LINEAR in targets:
        targets = sorted({module.rpartition(".")[2] for module in modules})
    name, _, revision = (base, "", "") if "://" in base or base[0] == "/" else base.partition("@")
    doubled = ["gate_up_proj"] * ("gate_up_proj" in fused)
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": name,
        "revision": revision or None,
        "r": lora.rank,
        "lora_alpha": lora.alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        "inference_mode": True,
        "target_modules": targets,
        "target_parameters": [f"experts.{parameter}" for parameter in fused] or None,
        "rank_pattern": dict.fromkeys(doubled, 2 * lora.rank),
        "alpha_pattern": dict.fromkeys(doubled, 2 * lora.alpha),
    }


def _adapted_expert_parameters(modules: set[str]) -> list[str]:
    adapted = []
    for parameter, matrices in _EXPERT_PARAMETERS.items():
        found = [f"mlp.experts.{matrix}" in modules for matrix in matrices]
        if any(found) and not all(found):
            raise JobError(
                "model.lora.targets: PEFT adapts the experts' gate_proj and up_proj only together; "
                "leave out --adapter to export the whole model"
            )
        adapted += [parameter] * all(found)
    return adapted


def _expert_factors(
    config: ModelConfig, model: Mapping[str, StoredArray], parameters: Sequence[str]
) -> Iterator[tuple[str, np.ndarray]]:
    """Yields A as [expert * rank, in] and B as [out, rank * expert], as `target_parameters` has."""
    experts = FAMILIES[config.model_type].experts_module
    routed = ((n, stack) for n, stack in enumerate(config.main_stacks) if stack.routed)
    for n, index, layer in ((n, *pair) for n, stack in routed for pair in enumerate(stack.layers)):
        # PEFT wraps the module once for each parameter, so the first is the innermost.
        for depth, parameter in enumerate(reversed(parameters)):
            weights = [f"stacks.{n}.mlp.experts.{m}.weight" for m in _EXPERT_PARAMETERS[parameter]]
            a, b = (
                np.stack([model[path].read(index) for path in paths])
                for paths in zip(*map(adapter_paths, weights), strict=True)
            )
            # Two adapters of one rank are one of twice the rank, whose B is block-diagonal.
            a = np.einsum("meri->emri", a).reshape(-1, a.shape[-1])
            b = np.einsum("meor,mn->monre", b, np.eye(len(b))).reshape(-1, len(a))
            module = f"model.layers.{layer}.{experts}{'.base_layer' * depth}"
            yield from zip(adapter_paths(module), (a, b), strict=True)
