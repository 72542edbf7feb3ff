"""Chooses the projections that get a LoRA adapter."""

from collections.abc import Sequence

from flax import nnx

from shoal.errors import JobError
from shoal.kit.nnx_state import dotted
from shoal_trainers.lm.architecture import ModelConfig
from shoal_trainers.lm.hf.names import is_target, stored_module
from shoal_trainers.lm.model.layers import Projection
from shoal_trainers.lm.model_blocks import ALL_LINEAR
from shoal_trainers.lm.roles import ADAPTABLE_ROLES


def targeted(block: nnx.Module, config: ModelConfig) -> list[Projection]:
    """Returns the block's projections that `model.lora.targets` names."""
    targets = config.lora.targets if config.lora else ()
    return [
        p for p, names in _adaptable(block, config) if any(is_target(t, names) for t in targets)
    ]


def check_targets(blocks: Sequence[nnx.Module], config: ModelConfig) -> None:
    offered = [names for block in blocks for _, names in _adaptable(block, config)]
    for target in config.lora.targets if config.lora else ():
        if not any(is_target(target, names) for names in offered):
            known = dict.fromkeys(names[0].rpartition(".")[2] for names in offered)
            raise JobError(
                f"model.lora.targets: {target!r} names no projection that LoRA can adapt; "
                f"choose from {', '.join(known)}, or {ALL_LINEAR}"
            )


def _adaptable(block: nnx.Module, config: ModelConfig) -> list[tuple[Projection, list[str]]]:
    """Returns each projection with its names: Shoal's, and the one in the family's checkpoints."""
    return [
        (module, [dotted(*path), stored_module(dotted(*path), module.weight.role, config)])
        for path, module in nnx.iter_modules(block)
        if isinstance(module, Projection) and module.weight.role in ADAPTABLE_ROLES
    ]
