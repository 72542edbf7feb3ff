"""The `optimizer` block of a job."""

import re
from typing import Annotated, Any, Literal

from pydantic import (
    Field,
    field_validator,
)

from shoal.job.limits import Index, NonNegative, Positive, Steps
from shoal.job.section import Section

Fraction = Annotated[float, Field(ge=0, le=1)]
Decay = Annotated[float, Field(ge=0, lt=1)]
FloatType = Literal["float32", "bfloat16"]


class OptimizerDefaults(Section):
    renamed = {"learning_rate": "lr"}  # noqa: RUF012

    name: str = "adamw"
    """The [optimizer](optimizers.md) is `adamw`, `muon`, or `my_module:make`, which is a function
    that returns an Optax transformation."""
    lr: NonNegative | None = None
    """The schedule peaks at this learning rate. Every stage needs one, of its own or from the top
    level."""
    schedule: Literal["constant", "cosine", "linear", "wsd"] = "constant"
    """After the warm-up, the learning rate follows a `constant`, `cosine`, `linear` or `wsd`
    schedule. `wsd` may be spelled `warmup-stable-decay`."""
    warmup_steps: Index = 0
    """The learning rate rises linearly over this many steps of each stage: step n has `lr * n /
    warmup_steps`."""
    decay_steps: Steps | None = None
    """The decay ends this many steps after the stage's start. The default is the length that the
    stage had at its first checkpoint, so that extending a stage does not change the rates that it
    has already used."""
    decay_fraction: Annotated[float, Field(gt=0, le=1)] = 0.2
    """A `wsd` schedule decays linearly over this final fraction of `decay_steps`."""
    final_lr_fraction: Fraction = 0.0
    """The learning rate decays to this fraction of `lr`."""
    b1: Decay = 0.9
    """Adam's first moment decays at this rate (beta1)."""
    b2: Decay = 0.95
    """Adam's second moment decays at this rate (beta2)."""
    eps: Positive = 1e-8
    """Adam adds this epsilon to the square root of its second moment."""
    weight_decay: NonNegative = 0.1
    """AdamW and Muon apply this decoupled weight decay to all trained parameters except norms and
    biases."""
    norms_by: Literal["name", "shape"] | None = None
    """A Flax module's norms and biases are recognised by `name`, or only by having the `shape` of a
    vector. The default is what the run began with, and `name` for a new run."""
    momentum: Decay = 0.95
    """Muon's momentum decays at this rate in each step."""
    nesterov: bool = True
    """With `true`, Muon uses Nesterov momentum, as `torch.optim.Muon` does."""
    qk_clip: Positive | None = 100.0
    """With Muon, [QK-clip](optimizers.md#qk-clip) shrinks each attention head whose largest logit
    is above this threshold. `null` turns it off."""
    clip_norm: Positive | None = 1.0
    """Gradients are clipped to this global norm, and `null` turns clipping off. The indexer and the
    main model are clipped separately."""
    moment_dtype: FloatType = "float32"
    """The optimizer's moments are stored as `float32` or `bfloat16`. Updates are always computed in
    float32."""
    rounding: Literal["stochastic", "nearest"] | None = None
    """Weights and moments that are stored in bfloat16 get `stochastic` rounding, or are rounded to
    the `nearest` value, which [loses small updates](precision.md#rounding). The default is what the
    run began with, and `stochastic` for a new run."""
    reduce_dtype: FloatType | None = None
    """Devices [sum a bfloat16 model's gradients](precision.md#gradient-sums) in `float32`, or in
    `bfloat16`, which sends half the bytes. The default is what the run began with, and `float32`
    for a new run."""
    reset: bool = False
    """With `true`, the stage starts with fresh optimizer state. With `false`, it takes over the
    previous stage's state if both train the same parameters."""

    @field_validator("name")
    @classmethod
    def _check_name(cls, name: str) -> str:
        if name not in ("adamw", "muon") and not re.fullmatch(r"\w+(\.\w+)*:\w+", name):
            raise ValueError(
                "should be adamw, muon, or my_module:make, a function that takes learning_rate "
                "and returns an Optax transformation"
            )
        return name

    @field_validator("schedule", mode="before")
    @classmethod
    def _abbreviate(cls, name: Any) -> Any:
        return "wsd" if name in ("warmup-stable-decay", "warmup_stable_decay") else name


class Optimizer(OptimizerDefaults):
    lr: NonNegative
