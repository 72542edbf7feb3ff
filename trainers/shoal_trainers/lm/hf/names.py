"""Maps the model's stacked arrays to the tensors of Hugging Face checkpoints."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from shoal_trainers.lm.architecture import ModelConfig, stack_of
from shoal_trainers.lm.families import FAMILIES
from shoal_trainers.lm.model_blocks import ALL_LINEAR
from shoal_trainers.lm.roles import EXPERT_ROLES, Role, adapted_weight


class Slot(NamedTuple):
    """The place of one layer's, or one expert's, parameter in a checkpoint."""

    tensor: str
    shape: tuple[int, ...]  # of the tensor
    expert: int | None = None  # set if the tensor holds all of a layer's experts
    first_row: int = 0  # within that expert, where its gate and up projections are one matrix

    def in_tensor(self, within: tuple[slice, ...]) -> tuple[Any, ...]:
        """Turns an index into the parameter into an index into the tensor."""
        if self.expert is None:
            return within
        rows, columns = within
        return self.expert, slice(self.first_row + rows.start, self.first_row + rows.stop), columns


def tensor_names(path: str, role: Role, config: ModelConfig) -> np.ndarray:
    """Returns the names of the tensors in an array, shaped like its layer and expert axes."""
    if (stack := stack_of(path)) is None:
        return np.array(path if role is Role.LM_HEAD else f"model.{path}", object)
    module = module_of(path)
    leaf = path.removeprefix(f"stacks.{stack}.{module}")
    within_layer: Any = stored_module(module, role, config) + leaf
    if role in EXPERT_ROLES:
        within_layer = [within_layer.format(n) for n in range(config.moe.num_experts)]
    layers = [f"model.layers.{layer}." for layer in config.stacks[stack].layers]
    return np.add.outer(np.array(layers, object), np.array(within_layer, object))


def slots(path: str, role: Role, shape: tuple[int, ...], config: ModelConfig) -> np.ndarray:
    """Returns the `Slot` of each parameter in an array, shaped like its layer and expert axes."""
    names, modules = tensor_names(path, role, config), FAMILIES[config.model_type].stored_modules
    shape, found = shape[names.ndim :], np.empty(names.shape, object)
    stored = modules.get(module_of(path), "{}") if role in EXPERT_ROLES else "{}"
    fused = [] if "{}" in stored else [ours for ours, theirs in modules.items() if theirs == stored]
    for index, name in np.ndenumerate(names):
        found[index] = Slot(name, shape)
        if fused:
            (rows, columns), part = shape, fused.index(module_of(path))
            whole = config.moe.num_experts, len(fused) * rows, columns
            found[index] = Slot(name, whole, index[-1], part * rows)
    return found


def module_of(path: str) -> str:
    """Returns the module within its layer, such as `mlp.up_proj`, of a weight or its adapter."""
    return (adapted_weight(path) or path).split(".", 2)[2].rpartition(".")[0]


def stored_module(module: str, role: Role, config: ModelConfig) -> str:
    """Returns a module's name in checkpoints, with `{}` in the place of an expert's number."""
    usual = module.replace("experts.", "experts.{}.") if role in EXPERT_ROLES else module
    return FAMILIES[config.model_type].stored_modules.get(module, usual)


def is_target(target: str, modules: Iterable[str]) -> bool:
    """Tells whether a LoRA target names one of the modules: as in PEFT, by its name's end."""
    return any(target == ALL_LINEAR or f".{name}".endswith(f".{target}") for name in modules)


def layer_of(name: str) -> int | None:
    number = name.removeprefix("model.layers.").partition(".")[0]
    return int(number) if number.isdecimal() else None


def is_stored_indexer(name: str) -> bool:
    """Recognises an indexer's tensor in a checkpoint. Files have names only, and no roles."""
    return ".indexer." in name


def mtp_copies(layer: int, config: ModelConfig) -> dict[str, str]:
    """Maps the shared tensors that a checkpoint repeats in an MTP module to their paths."""
    head = "embed_tokens" if config.tie_word_embeddings else "lm_head"
    return {
        f"model.layers.{layer}.embed_tokens.weight": "embed_tokens.weight",
        f"model.layers.{layer}.shared_head.head.weight": f"{head}.weight",
    }
