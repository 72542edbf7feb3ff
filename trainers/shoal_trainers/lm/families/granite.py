"""Granite MoE: a softmax router, muP's multipliers, and all experts stored in two tensors."""

from dataclasses import replace
from typing import Literal

from shoal.job.limits import Length, Positive, Size
from shoal_trainers.lm.architecture import GqaSpec, MoeSpec, Multipliers
from shoal_trainers.lm.families.base import Family
from shoal_trainers.lm.families.gqa import BiasedGqaConfig, SoftmaxMoeConfig, exported_as
from shoal_trainers.lm.limits import Experts, Layers, Span


class GraniteMoeConfig(BiasedGqaConfig, SoftmaxMoeConfig):
    experts_key, expert_size_key = "num_local_experts", "intermediate_size"

    model_type: Literal["granitemoe"] = "granitemoe"
    vocab_size: Length = 32_000
    hidden_size: Size = 4096
    num_hidden_layers: Layers = 32
    max_position_embeddings: Span = 2048

    embedding_multiplier: Positive = 1.0
    attention_multiplier: Positive = 1.0
    residual_multiplier: Positive = 1.0
    logits_scaling: Positive = 1.0

    intermediate_size: Size = 11_008
    num_local_experts: Experts = 8
    num_experts_per_tok: Experts = 2

    @property
    def attention(self) -> GqaSpec:
        return replace(super().attention, softmax_scale=self.attention_multiplier)

    @property
    def moe(self) -> MoeSpec:
        sizes = self.num_local_experts, self.num_experts_per_tok, self.intermediate_size
        return self._softmax_moe(*sizes, normalize=True)

    @property
    def multipliers(self) -> Multipliers:
        logits = 1 / self.logits_scaling
        return Multipliers(self.embedding_multiplier, self.residual_multiplier, logits)


GRANITE_MOE = Family(
    config=GraniteMoeConfig,
    model_types={"granitemoe": {}},
    export_settings=exported_as("GraniteMoeForCausalLM"),
    aliases={"num_experts": "num_local_experts"},
    stored_modules={
        "mlp.gate": "block_sparse_moe.router.layer",
        "mlp.experts.gate_proj": "block_sparse_moe.input_linear",
        "mlp.experts.up_proj": "block_sparse_moe.input_linear",
        "mlp.experts.down_proj": "block_sparse_moe.output_linear",
    },
    experts_module="block_sparse_moe.experts",
)
