"""The blocks inside a job's `model` block: `rope_parameters` and `lora`."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple, Self, get_args

from pydantic import (
    Field,
    field_validator,
    model_validator,
)

from shoal.job.limits import MAX_ITEMS, NonNegative, Positive, Size
from shoal.job.section import Section, problem
from shoal_trainers.lm.limits import Span

ALL_LINEAR = "all-linear"
_YARN_KEYS = ("attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate")
_LLAMA3_KEYS = ("low_freq_factor", "high_freq_factor")


class IdleKeys(NamedTuple):
    """Keys of the `model` block that the other settings leave without effect."""

    keys: Sequence[str]
    reason: str


class Rope(Section):
    # `dynamic` equals `default` up to `max_position_embeddings`, and is refused beyond.
    rope_type: Literal["default", "linear", "dynamic", "llama3", "yarn"] = "default"
    rope_theta: Positive = 10_000.0
    factor: Positive | None = None
    original_max_position_embeddings: Span | None = None
    attention_factor: Positive | None = None
    beta_fast: Positive = 32.0
    beta_slow: Positive = 1.0
    mscale: NonNegative | None = None
    mscale_all_dim: NonNegative | None = None
    truncate: bool = True
    low_freq_factor: Positive | None = None
    high_freq_factor: Positive | None = None

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, given: Any) -> Any:
        """Names an unknown kind of RoPE, rather than one of the keys that come with it."""
        kinds = get_args(cls.model_fields["rope_type"].annotation)
        if isinstance(given, dict) and (kind := given.get("rope_type", "default")) not in kinds:
            raise problem("rope_type", kind, f"only {', '.join(kinds)} are implemented")
        return super()._check_keys(given)  # type: ignore[operator]

    @model_validator(mode="after")
    def _check_type(self) -> Self:
        if self.rope_type == "default" and self.factor not in (None, 1):
            raise problem("factor", self.factor, "has no effect without rope_type: yarn")
        needed = {"linear": ["factor"], "dynamic": ["factor"], "llama3": ["factor", *_LLAMA3_KEYS]}
        for key in needed.get(self.rope_type, ()):
            if getattr(self, key) is None:
                raise problem(key, None, f"rope_type {self.rope_type} needs a value")
        low, high = self.low_freq_factor or 0, self.high_freq_factor or 0
        if self.rope_type == "llama3" and high < low:
            raise problem("high_freq_factor", high, f"should be at least low_freq_factor = {low}")
        return self

    def idle_keys(self) -> Iterator[IdleKeys]:
        if self.rope_type != "llama3":
            yield IdleKeys(_LLAMA3_KEYS, "rope_type is not llama3")
        if self.rope_type != "yarn":
            length = ["original_max_position_embeddings"] * (self.rope_type != "llama3")
            yield IdleKeys([*length, *_YARN_KEYS], "rope_type is not yarn")
        elif self.attention_factor:
            yield IdleKeys(["mscale"], "attention_factor takes its place")
        elif not self.mscale_all_dim:
            yield IdleKeys(["mscale"], "it applies only together with mscale_all_dim")


class Lora(Section):
    """Low-rank adaptation (Hu et al., 2021). The defaults are PEFT's."""

    renamed = {"r": "rank", "lora_alpha": "alpha", "target_modules": "targets"}  # noqa: RUF012

    rank: Size = 8
    alpha: Positive = 8.0
    targets: tuple[str, ...] = Field(("q_proj", "v_proj"), min_length=1, max_length=MAX_ITEMS)

    @field_validator("targets", mode="before")
    @classmethod
    def _as_list(cls, given: Any) -> Any:
        return [given] if isinstance(given, str) else given

    @property
    def scale(self) -> float:
        return self.alpha / self.rank
