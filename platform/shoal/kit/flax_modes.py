"""Puts a Flax module, with any Linen modules inside it, into training or evaluation mode."""

import dataclasses
from typing import Any

from flax import linen, nnx

# The fields that Linen modules use for their mode, and their values in evaluation.
_EVALUATING = {"deterministic": True, "use_running_average": True}
_EVALUATING |= dict.fromkeys(("train", "training", "is_training"), False)


def set_mode(module: nnx.Module, training: bool) -> None:
    """In training, a BatchNorm that was built frozen stays so, and Linen modules stay as built."""
    parts = [part for _, part in nnx.iter_modules(module)]
    if training:
        frozen: list[Any] = [part for part in parts if vars(part).get("use_running_average")]
        module.train()
        for part in frozen:
            part.use_running_average = True
        return
    module.eval()
    for part in parts:
        if isinstance(part, nnx.bridge.ToNNX):
            part.to_nnx__module = _evaluating(part.to_nnx__module)


def _evaluating(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_evaluating, value))
    if not isinstance(value, linen.Module):
        return value
    names = {field.name for field in dataclasses.fields(value) if field.init} - {"parent", "name"}
    fields = {name: getattr(value, name) for name in names}
    modes = {n: _EVALUATING[n] for n in names & _EVALUATING.keys() if isinstance(fields[n], bool)}
    changes: dict[str, Any] = {name: _evaluating(field) for name, field in fields.items()} | modes
    return value.clone(**changes)
