"""Maps the model's stacked arrays to the tensor names of Hugging Face checkpoints."""

from typing import Any

import numpy as np

from shoal_trainers.lm.architecture import ModelConfig, stack_of
from shoal_trainers.lm.roles import EXPERT_ROLES, Role


def tensor_names(path: str, role: Role, config: ModelConfig) -> np.ndarray:
    """Returns the names of the tensors in an array, shaped like its layer and expert axes."""
    if (stack := stack_of(path)) is None:
        return np.array(path if role is Role.LM_HEAD else f"model.{path}", object)
    within_layer: Any = path.removeprefix(f"stacks.{stack}.")
    if role in EXPERT_ROLES:
        module, matrix, leaf = within_layer.rsplit(".", 2)
        within_layer = [f"{module}.{n}.{matrix}.{leaf}" for n in range(config.moe.num_experts)]
    layers = [f"model.layers.{layer}." for layer in config.stacks[stack].layers]
    return np.add.outer(np.array(layers, object), np.array(within_layer, object))


def layer_of(name: str) -> int | None:
    number = name.removeprefix("model.layers.").partition(".")[0]
    return int(number) if number.isdecimal() else None


def is_stored_indexer(name: str) -> bool:
    """Recognises an indexer's tensor in a checkpoint. Files have names only, and no roles."""
    return ".indexer." in name
