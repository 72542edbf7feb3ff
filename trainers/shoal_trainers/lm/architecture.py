"""A model's architecture, in terms that belong to no family.

Each family subclasses `ModelConfig` with its own keys, and translates them into the specs here. The
layers, the sharding and the cost model read only this module.
"""

import itertools
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple, Self

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from shoal.job.optimizer import FloatType
from shoal.job.section import Section, problem


@dataclass(frozen=True)
class MlaSpec:
    """Multi-head latent attention."""

    q_lora_rank: int | None
    kv_lora_rank: int
    qk_nope_head_dim: int
    qk_rope_head_dim: int
    v_head_dim: int
    rope_interleave: bool

    sliding_window: ClassVar[None] = None

    @property
    def qk_head_dim(self) -> int:
        return self.qk_nope_head_dim + self.qk_rope_head_dim

    @property
    def latent_dim(self) -> int:
        """A compressed key is the KV latent, followed by the RoPE part that all heads share."""
        return self.kv_lora_rank + self.qk_rope_head_dim

    @property
    def rotary_dim(self) -> int:
        return self.qk_rope_head_dim


@dataclass(frozen=True)
class GqaSpec:
    """Grouped-query attention."""

    num_kv_heads: int
    head_dim: int
    sliding_window: int | None  # the most keys that a query attends to

    @property
    def rotary_dim(self) -> int:
        return self.head_dim


@dataclass(frozen=True)
class IndexerSpec:
    """The lightning indexer of DeepSeek Sparse Attention."""

    num_heads: int
    head_dim: int
    topk: int


@dataclass(frozen=True)
class MoeSpec:
    """A mixture-of-experts layer and its router."""

    num_experts: int
    top_k: int
    intermediate_size: int
    scoring: Literal["softmax", "sigmoid"]
    normalize_gates: bool
    gate_scale: float = 1.0
    router_bias: bool = False  # for auxiliary-loss-free load balancing
    num_groups: int = 1
    topk_groups: int = 1  # a token's experts come from this many groups
    shared_intermediate_size: int = 0  # of all shared experts together


class Stack(NamedTuple):
    """Consecutive layers of one kind, whose weights are stored stacked as `stacks.N.*`."""

    layers: range
    routed: bool


class IdleKeys(NamedTuple):
    """Keys of the `model` block that the other settings leave without effect."""

    keys: Sequence[str]
    reason: str


class Rope(Section):
    rope_type: Literal["default", "yarn"] = "default"
    rope_theta: PositiveFloat = 10_000.0
    factor: PositiveFloat | None = None
    original_max_position_embeddings: PositiveInt | None = None
    attention_factor: PositiveFloat | None = None
    beta_fast: PositiveFloat = 32.0
    beta_slow: PositiveFloat = 1.0
    mscale: NonNegativeFloat | None = None
    mscale_all_dim: NonNegativeFloat | None = None
    truncate: bool = True

    @model_validator(mode="after")
    def _check_type(self) -> Self:
        if self.rope_type == "default" and self.factor not in (None, 1):
            raise problem("factor", self.factor, "has no effect without rope_type: yarn")
        return self

    def idle_keys(self) -> Iterator[IdleKeys]:
        if self.rope_type == "default":
            plain = ("rope_type", "rope_theta", "factor")
            yield IdleKeys(
                [k for k in Rope.model_fields if k not in plain], "rope_type is not yarn"
            )
        elif self.attention_factor:
            yield IdleKeys(["mscale"], "attention_factor takes its place")
        elif not self.mscale_all_dim:
            yield IdleKeys(["mscale"], "it applies only together with mscale_all_dim")


class ModelConfig(Section):
    """The keys of the `model` block that all families have, under transformers' names."""

    experts_key: ClassVar[str]  # the family's key for the number of routed experts
    _inherited_keys: frozenset[str] = frozenset()

    pretrained: str | None = None
    model_type: str
    dtype: FloatType = "float32"
    param_dtype: FloatType = "float32"

    vocab_size: PositiveInt
    bos_token_id: NonNegativeInt | None = None
    eos_token_id: NonNegativeInt | None = None
    pad_token_id: int | None = None
    hidden_size: PositiveInt
    num_hidden_layers: PositiveInt
    rms_norm_eps: PositiveFloat = 1e-6
    initializer_range: PositiveFloat = 0.02
    tie_word_embeddings: bool = False

    num_attention_heads: PositiveInt
    attention_bias: bool = False
    max_position_embeddings: PositiveInt
    rope_parameters: Rope = Rope()

    intermediate_size: PositiveInt

    @property
    @abstractmethod
    def attention(self) -> MlaSpec | GqaSpec: ...

    @property
    def indexer(self) -> IndexerSpec | None:
        return None

    @property
    @abstractmethod
    def moe(self) -> MoeSpec: ...

    @property
    @abstractmethod
    def routed_layers(self) -> list[bool]:
        """Tells, for each layer, whether its feed-forward part is a mixture of experts."""

    @property
    def stacks(self) -> list[Stack]:
        routed = self.routed_layers
        return [Stack(layers, routed[layers.start]) for layers in equal_runs(routed)]

    def idle_keys(self) -> Iterator[IdleKeys]:
        """Yields the keys that have no effect on this model, whether or not they are set."""
        if all(self.routed_layers):
            yield IdleKeys(["intermediate_size"], "every layer has experts")
        for keys, reason in self.rope_parameters.idle_keys():
            yield IdleKeys([f"rope_parameters.{key}" for key in keys], reason)

    def is_set_by_job(self, key: str) -> bool:
        """Tells whether the job gave a dotted key a value, instead of a checkpoint or a default."""
        *block, name = key.split(".")
        section = getattr(self, block[0]) if block else self
        given = name in section.model_fields_set and getattr(section, name) is not None
        return given and key not in self._inherited_keys

    def model_post_init(self, inherited_keys: Any, /) -> None:
        """Takes pydantic's validation context: the keys that came from `model.pretrained`."""
        self._inherited_keys = frozenset(inherited_keys or ())

    @model_validator(mode="after")
    def _check_padding(self) -> Self:
        known = -self.vocab_size <= (self.pad_token_id or 0) < self.vocab_size
        self._require(
            "pad_token_id", known, f"should be below model.vocab_size = {self.vocab_size}"
        )
        return self

    def _require(self, key: str, holds: bool, remedy: str) -> None:
        if not holds:
            raise problem(key, getattr(self, key), remedy)


def stack_of(path: str) -> int | None:
    """Returns the N of a parameter at `stacks.N.*`, and None for one outside the layers."""
    return int(path.split(".")[1]) if path.startswith("stacks.") else None


def equal_runs(values: Sequence[object]) -> list[range]:
    """Returns the index range of each run of consecutive equal values."""
    lengths = [len(list(run)) for _, run in itertools.groupby(values)]
    return [range(*ends) for ends in itertools.pairwise(itertools.accumulate(lengths, initial=0))]
