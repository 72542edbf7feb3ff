"""The `optimizer` block of a job."""

from typing import Annotated, Any, Literal

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
)

from shoal.job.section import Section

Fraction = Annotated[float, Field(ge=0, le=1)]
Decay = Annotated[float, Field(ge=0, lt=1)]
FloatType = Literal["float32", "bfloat16"]


class OptimizerDefaults(Section):
    renamed = {"learning_rate": "lr"}  # noqa: RUF012

    name: Literal["adamw"] = "adamw"
    """The only one."""
    lr: NonNegativeFloat | None = None
    """The peak learning rate. Every stage needs one."""
    schedule: Literal["constant", "cosine", "linear", "wsd"] = "constant"
    """Or `cosine`, `linear`, `wsd` (also spelled `warmup-stable-decay`)."""
    warmup_steps: NonNegativeInt = 0
    """Step n of the warm-up has the rate `lr * n / warmup_steps`."""
    decay_steps: PositiveInt | None = None
    """Where the decay ends, counted from the stage's start. Default: the stage's length when it got
    its first checkpoint, so that extending it does not rewrite its past."""
    decay_fraction: Annotated[float, Field(gt=0, le=1)] = 0.2
    """For `wsd`: the last share of `decay_steps`, over which the rate falls linearly."""
    final_lr_fraction: Fraction = 0.0
    """The share of `lr` that is left after the decay."""
    b1: Decay = 0.9
    """The decay of Adam's first moment."""
    b2: Decay = 0.95
    """The decay of its second."""
    eps: PositiveFloat = 1e-8
    """Added to the root of the second."""
    weight_decay: NonNegativeFloat = 0.1
    """Spares norms and biases."""
    clip_norm: PositiveFloat | None = 1.0
    """`null` for none. The indexer and the main model are clipped separately."""
    moment_dtype: FloatType = "float32"
    """Or `bfloat16`, for both stored moments. Updates are computed in float32."""
    reset: bool = False
    """Moments carry into a stage that trains the same parameters, unless this is set."""

    @field_validator("schedule", mode="before")
    @classmethod
    def _abbreviate(cls, name: Any) -> Any:
        return "wsd" if name in ("warmup-stable-decay", "warmup_stable_decay") else name


class Optimizer(OptimizerDefaults):
    lr: NonNegativeFloat
