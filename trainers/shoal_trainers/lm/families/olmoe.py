"""OLMoE: a softmax router, and QK-norm over all heads together."""

from dataclasses import replace
from typing import Literal, Self

from pydantic import model_validator

from shoal.job.limits import Length, NonNegative, Positive, Size
from shoal_trainers.lm.architecture import GqaSpec, MoeSpec
from shoal_trainers.lm.families.base import Family
from shoal_trainers.lm.families.gqa import BiasedGqaConfig, SoftmaxMoeConfig, exported_as
from shoal_trainers.lm.limits import Experts, Heads, Layers, Offset, Span


class OlmoeConfig(BiasedGqaConfig, SoftmaxMoeConfig):
    experts_key, expert_size_key = "num_experts", "intermediate_size"

    model_type: Literal["olmoe"] = "olmoe"
    vocab_size: Length = 50_304
    pad_token_id: Offset | None = 1
    hidden_size: Size = 2048
    num_hidden_layers: Layers = 16
    rms_norm_eps: Positive = 1e-5

    num_attention_heads: Heads = 16
    max_position_embeddings: Span = 4096
    clip_qkv: Positive | None = None

    intermediate_size: Size = 2048
    num_experts: Experts = 64
    num_experts_per_tok: Experts = 8
    norm_topk_prob: bool = False
    router_aux_loss_coef: NonNegative | None = 1e-2

    @property
    def attention(self) -> GqaSpec:
        return replace(super().attention, qk_norm="projection", clip_qkv=self.clip_qkv)

    @property
    def moe(self) -> MoeSpec:
        sizes = self.num_experts, self.num_experts_per_tok, self.intermediate_size
        return self._softmax_moe(*sizes, normalize=self.norm_topk_prob)

    @model_validator(mode="after")
    def _check_query_norm(self) -> Self:
        self._require(
            "hidden_size",
            self.hidden_size == self.num_attention_heads * self.attention.head_dim,
            "should be model.num_attention_heads times the size of a head",
        )
        return self


OLMOE = Family(
    config=OlmoeConfig,
    model_types={"olmoe": {}},
    export_settings=exported_as("OlmoeForCausalLM"),
    aliases={"num_local_experts": "num_experts"},
)
