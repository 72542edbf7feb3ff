"""The `model` and `objective` blocks of a job. Names and defaults are those of transformers."""

from typing import Any, Literal, Self

from pydantic import (
    BaseModel,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from shoal.job.schema import FloatType
from shoal.job.section import Section, problem
from shoal_trainers.moe import hub_config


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


class ModelConfig(Section):
    renamed = hub_config.RENAMED | {"use_sparse_indexer": "use_indexer"}

    pretrained: str | None = None
    model_type: Literal["deepseek_v32", "deepseek_v3", "kimi_k2"] = "deepseek_v32"
    dtype: FloatType = "float32"
    param_dtype: FloatType = "float32"

    vocab_size: PositiveInt = 129_280
    eos_token_id: NonNegativeInt | None = None
    hidden_size: PositiveInt = 7168
    num_hidden_layers: PositiveInt = 61
    rms_norm_eps: PositiveFloat = 1e-6
    initializer_range: PositiveFloat = 0.02
    tie_word_embeddings: bool = False

    num_attention_heads: PositiveInt = 128
    q_lora_rank: PositiveInt = 1536
    kv_lora_rank: PositiveInt = 512
    qk_nope_head_dim: PositiveInt = 128
    qk_rope_head_dim: PositiveInt = 64
    v_head_dim: PositiveInt = 128
    attention_bias: bool = False
    max_position_embeddings: PositiveInt = 163_840
    rope_parameters: Rope = Rope()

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
    num_experts_per_tok: PositiveInt = 8
    n_group: PositiveInt = 8
    topk_group: PositiveInt = 4
    norm_topk_prob: bool = True
    routed_scaling_factor: PositiveFloat = 2.5

    @property
    def routed_layers(self) -> list[bool]:
        """For each layer, whether its feed-forward part is a mixture of experts."""
        if self.mlp_layer_types:
            return [kind == "sparse" for kind in self.mlp_layer_types]
        return [layer >= self.first_k_dense_replace for layer in range(self.num_hidden_layers)]

    @model_validator(mode="after")
    def _check_shapes(self) -> Self:
        layers, rope_dim = self.num_hidden_layers, self.qk_rope_head_dim
        self._require("qk_rope_head_dim", rope_dim % 2 == 0, "should be even")
        self._require(
            "indexer_head_dim",
            not self.use_indexer or self.indexer_head_dim >= rope_dim,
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

    def _require(self, key: str, holds: bool, remedy: str) -> None:
        if not holds:
            raise problem(key, getattr(self, key), remedy)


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
    model: ModelConfig
    objective: Objective

    @field_validator("model", mode="before")
    @classmethod
    def _from_hub_spelling(cls, given: Any) -> Any:
        return hub_config.resolve(given, ModelConfig.model_fields) if type(given) is dict else given

    @model_validator(mode="after")
    def _fit_objective_to_model(self) -> Self:
        objective = self.objective
        if not self.model.use_indexer:
            off = {"indexer_loss_weight": 0.0, "indexer_sparse_training": False}
            for key in sorted(objective.model_fields_set & off.keys()):
                if value := getattr(objective, key):
                    raise problem(f"objective.{key}", value, "needs model.use_indexer: true")
            self.objective = objective.model_copy(update=off)
        if objective.balance_loss_weight and not any(self.model.routed_layers):
            raise problem(
                "objective.balance_loss_weight",
                objective.balance_loss_weight,
                "the model has no experts; lower model.first_k_dense_replace",
            )
        return self
