"""Hugging Face's tensor names."""

from typing import Any

import numpy as np

from shoal_trainers.lm.config import ModelConfig


def tensor_names(path: str, config: ModelConfig) -> np.ndarray:
    """The names of the tensors that one of the model's arrays stacks, along its leading axes."""
    if not path.startswith("stacks."):
        return np.array(path if path.startswith("lm_head.") else f"model.{path}", object)
    _, stack, rest = path.split(".", 2)
    within_layer: Any = rest
    if ".experts." in rest:
        experts = range(config.experts)
        within_layer = [rest.replace(".experts.", f".experts.{expert}.") for expert in experts]
    layers = [f"model.layers.{layer}." for layer in config.stacks[int(stack)].layers]
    return np.add.outer(np.array(layers, object), np.array(within_layer, object))


def layer_of(name: str) -> int | None:
    number = name.removeprefix("model.layers.").partition(".")[0]
    return int(number) if number.isdecimal() else None
