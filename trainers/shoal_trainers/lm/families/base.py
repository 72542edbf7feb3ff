"""The record that holds everything specific to one model family."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from shoal_trainers.lm.architecture import ModelConfig

Settings = dict[str, Any]  # as in a `config.json`, or in a job's `model` block
Shapes = Mapping[str, tuple[int, ...]]  # by tensor name
_Config = TypeVar("_Config", bound=ModelConfig)


@dataclass(frozen=True)
class Family(Generic[_Config]):
    config: type[_Config]
    """Has the family's keys and defaults, and derives its attention, indexer and MoE specs."""

    model_types: Mapping[str, Settings]
    """Maps each `model_type` to those of its defaults that differ from the config class's."""

    export_settings: Callable[[_Config, Settings], Settings]
    """Turns the dumped config into the family's `config.json`, with its `architectures`."""

    fixed_keys: Callable[[Settings], Settings] = field(default=lambda _: {})
    """Returns keys that would change the mathematics, each with the one value implemented."""

    aliases: Mapping[str, str] = field(default_factory=dict)
    """Maps other names that both a job and a `config.json` may use to the config class's keys."""

    supersedes: Mapping[str, str] = field(default_factory=dict)
    """Maps a job's key to the checkpoint's key that is dropped, since it would override it."""

    stored_modules: Mapping[str, str] = field(default_factory=dict)
    """Maps a layer's modules to their names in a checkpoint, where those differ.

    `{}` stands for an expert's number. A name without it holds all the experts, and modules with
    the same name are stacked by row, in this order.
    """

    experts_module: str = "mlp.experts"
    """Names the module that holds a layer's experts once transformers has loaded them."""

    empty_tensors: Callable[[_Config], Shapes] = field(default=lambda _: {})
    """Returns tensors of size zero that transformers expects in an export."""
