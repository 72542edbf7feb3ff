"""The `model` and `objective` blocks of a job. Names and defaults are those of transformers."""

import itertools
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, Literal, NamedTuple, Self

from pydantic import (
    BaseModel,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    SerializeAsAny,
    field_validator,
    model_validator,
)

from shoal.job.optimizer import FloatType
from shoal.job.section import Section, problem
from shoal_trainers.lm.hf import config as hub_config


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


class Stack(NamedTuple):
    """Consecutive layers of one kind."""

    layers: range
    routed: bool


class ModelConfig(Section):
    """What the families share."""

    experts_key: ClassVar[str]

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
    moe_intermediate_size: PositiveInt
    num_experts_per_tok: PositiveInt = 8
    norm_topk_prob: bool

    @property
    @abstractmethod
    def routed_layers(self) -> list[bool]:
        """For each layer, whether its feed-forward part is a mixture of experts."""

    @property
    @abstractmethod
    def rope_dim(self) -> int: ...

    @property
    def experts(self) -> int:
        return getattr(self, self.experts_key)

    @property
    def has_indexer(self) -> bool:
        return False

    @property
    def window(self) -> int | None:
        """The most keys that a query sees."""
        return None

    @property
    def stacks(self) -> list[Stack]:
        routed = self.routed_layers
        return [Stack(layers, routed[layers.start]) for layers in runs(routed)]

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


class DeepseekConfig(ModelConfig):
    renamed = hub_config.RENAMED | {"use_sparse_indexer": "use_indexer"}
    experts_key = "n_routed_experts"

    model_type: Literal["deepseek_v32", "deepseek_v3", "kimi_k2"] = "deepseek_v32"
    vocab_size: PositiveInt = 129_280
    hidden_size: PositiveInt = 7168
    num_hidden_layers: PositiveInt = 61

    num_attention_heads: PositiveInt = 128
    q_lora_rank: PositiveInt | None = 1536
    kv_lora_rank: PositiveInt = 512
    qk_nope_head_dim: PositiveInt = 128
    qk_rope_head_dim: PositiveInt = 64
    v_head_dim: PositiveInt = 128
    max_position_embeddings: PositiveInt = 163_840
    rope_interleave: bool = True

    use_indexer: bool = True
    indexer_n_heads: PositiveInt = 64
    indexer_head_dim: PositiveInt = 128
    indexer_topk: PositiveInt = 2048

    intermediate_size: PositiveInt = 18_432
    first_k_dense_replace: NonNegativeInt = 3
    mlp_layer_types: tuple[Literal["dense", "sparse"], ...] | None = None
    moe_intermediate_size: PositiveInt = 2048
    n_routed_experts: PositiveInt = 256
    n_shared_experts: NonNegativeInt = 1
    n_group: PositiveInt = 8
    topk_group: PositiveInt = 4
    norm_topk_prob: bool = True
    routed_scaling_factor: PositiveFloat = 2.5

    @property
    def routed_layers(self) -> list[bool]:
        if self.mlp_layer_types:
            return [kind == "sparse" for kind in self.mlp_layer_types]
        return [layer >= self.first_k_dense_replace for layer in range(self.num_hidden_layers)]

    @property
    def rope_dim(self) -> int:
        return self.qk_rope_head_dim

    @property
    def has_indexer(self) -> bool:
        return self.use_indexer

    @model_validator(mode="after")
    def _check_shapes(self) -> Self:
        layers, rope_dim = self.num_hidden_layers, self.qk_rope_head_dim
        self._require("qk_rope_head_dim", rope_dim % 2 == 0, "should be even")
        if self.use_indexer:
            for key in ("q_lora_rank", "rope_interleave"):
                self._require(key, bool(getattr(self, key)), "needs model.use_indexer: false")
            self._require(
                "indexer_head_dim",
                self.indexer_head_dim >= rope_dim,
                f"should be at least model.qk_rope_head_dim = {rope_dim}",
            )
        self._require(
            "mlp_layer_types",
            len(self.routed_layers) == layers,
            f"should have model.num_hidden_layers = {layers} entries",
        )
        if any(self.routed_layers):
            experts, groups = self.n_routed_experts, self.n_group
            reach = experts // groups * self.topk_group
            self._require(
                "n_group",
                experts % groups == 0,
                f"should divide model.n_routed_experts = {experts}; 1 means no groups",
            )
            self._require(
                "topk_group",
                self.topk_group <= groups,
                f"should be at most model.n_group = {groups}",
            )
            self._require(
                "num_experts_per_tok",
                self.num_experts_per_tok <= reach,
                f"should be at most {reach}, the experts in model.topk_group = {self.topk_group} "
                f"of model.n_group = {groups} groups",
            )
        return self


class Qwen3Config(ModelConfig):
    renamed = {"n_routed_experts": "num_experts"}  # noqa: RUF012
    experts_key = "num_experts"

    model_type: Literal["qwen3_moe"] = "qwen3_moe"
    vocab_size: PositiveInt = 151_936
    hidden_size: PositiveInt = 2048
    num_hidden_layers: PositiveInt = 24

    num_attention_heads: PositiveInt = 32
    num_key_value_heads: PositiveInt = 4
    head_dim: PositiveInt | None = None
    max_position_embeddings: PositiveInt = 32_768
    use_sliding_window: bool = False
    sliding_window: PositiveInt | None = 4096
    use_indexer: bool = False

    intermediate_size: PositiveInt = 6144
    decoder_sparse_step: PositiveInt = 1
    mlp_only_layers: tuple[NonNegativeInt, ...] | None = None
    moe_intermediate_size: PositiveInt = 768
    num_experts: NonNegativeInt = 128
    norm_topk_prob: bool = False

    @property
    def routed_layers(self) -> list[bool]:
        dense, step = self.mlp_only_layers or (), self.decoder_sparse_step
        layers = range(self.num_hidden_layers)
        return [self.num_experts > 0 and n not in dense and (n + 1) % step == 0 for n in layers]

    @property
    def rope_dim(self) -> int:
        """The whole of a head."""
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def window(self) -> int | None:
        return self.sliding_window if self.use_sliding_window else None

    @model_validator(mode="after")
    def _check_shapes(self) -> Self:
        heads = self.num_attention_heads
        self._require("use_indexer", not self.use_indexer, "needs a DeepSeek family's attention")
        self._require("head_dim", self.rope_dim > 0 and self.rope_dim % 2 == 0, "should be even")
        self._require(
            "num_key_value_heads",
            heads % self.num_key_value_heads == 0,
            f"should divide model.num_attention_heads = {heads}",
        )
        self._require(
            "num_experts_per_tok",
            self.num_experts_per_tok <= self.num_experts or not any(self.routed_layers),
            f"should be at most model.num_experts = {self.num_experts}",
        )
        return self


FAMILIES: dict[str, type[ModelConfig]] = {
    "deepseek_v32": DeepseekConfig,
    "deepseek_v3": DeepseekConfig,
    "kimi_k2": DeepseekConfig,
    "qwen3_moe": Qwen3Config,
}


class Objective(Section):
    lm_loss_weight: NonNegativeFloat = 1.0
    indexer_loss_weight: NonNegativeFloat = 1.0
    indexer_sparse_training: bool = True
    balance_loss_weight: NonNegativeFloat = 0.0
    router_bias_rate: NonNegativeFloat = 1e-3

    @property
    def loss_weights(self) -> dict[str, float]:
        """The active terms."""
        weights = {
            "lm": self.lm_loss_weight,
            "indexer": self.indexer_loss_weight,
            "balance": self.balance_loss_weight,
        }
        return {term: weight for term, weight in weights.items() if weight}


class MoeConfig(BaseModel):
    model: SerializeAsAny[ModelConfig]
    objective: Objective

    @field_validator("model", mode="before")
    @classmethod
    def _from_hub_spelling(cls, given: Any) -> Any:
        if type(given) is not dict:
            return given
        settings = hub_config.resolve(given, {name: f.model_fields for name, f in FAMILIES.items()})
        family = settings.get("model_type", "deepseek_v32")
        without_indexer = {} if family == "deepseek_v32" else {"use_indexer": False}
        return FAMILIES[family].model_validate(without_indexer | settings)

    @model_validator(mode="after")
    def _fit_objective_to_model(self) -> Self:
        objective = self.objective
        if not self.model.has_indexer:
            off = {"indexer_loss_weight": 0.0, "indexer_sparse_training": False}
            for key in sorted(objective.model_fields_set & off.keys()):
                if value := getattr(objective, key):
                    raise problem(f"objective.{key}", value, "needs model.use_indexer: true")
            self.objective = objective.model_copy(update=off)
        if objective.balance_loss_weight and not any(self.model.routed_layers):
            raise problem(
                "objective.balance_loss_weight",
                objective.balance_loss_weight,
                "the model has no layer with experts",
            )
        return self


def runs(values: Sequence[object]) -> list[range]:
    """The places of each run of equal values."""
    lengths = [len(list(run)) for _, run in itertools.groupby(values)]
    return [range(*ends) for ends in itertools.pairwise(itertools.accumulate(lengths, initial=0))]
