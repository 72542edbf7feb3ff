"""Mistral and Mixtral: a sliding window in every layer, and in Mixtral a softmax router."""

from typing import Literal

from shoal.job.limits import Length, Positive, Size
from shoal_trainers.lm.architecture import MoeSpec
from shoal_trainers.lm.families.base import Family
from shoal_trainers.lm.families.gqa import GqaConfig, SoftmaxMoeConfig, exported_as
from shoal_trainers.lm.limits import Experts, Heads, Layers, Span


class _MistralKeys(GqaConfig):
    vocab_size: Length = 32_000
    hidden_size: Size = 4096
    num_hidden_layers: Layers = 32
    num_key_value_heads: Heads | None = 8
    max_position_embeddings: Span = 131_072
    sliding_window: Span | None = None
    intermediate_size: Size = 14_336

    @property
    def sliding_windows(self) -> list[int | None]:
        return [self.sliding_window] * self.num_hidden_layers


class MistralConfig(_MistralKeys):
    model_type: Literal["mistral"] = "mistral"
    sliding_window: Span | None = 4096


class MixtralConfig(_MistralKeys, SoftmaxMoeConfig):
    experts_key, expert_size_key = "num_local_experts", "intermediate_size"

    model_type: Literal["mixtral"] = "mixtral"
    rms_norm_eps: Positive = 1e-5
    num_local_experts: Experts = 8
    num_experts_per_tok: Experts = 2

    @property
    def moe(self) -> MoeSpec:
        sizes = self.num_local_experts, self.num_experts_per_tok, self.intermediate_size
        return self._softmax_moe(*sizes, normalize=True)


MISTRAL = Family(
    config=MistralConfig,
    model_types={"mistral": {}},
    export_settings=exported_as("MistralForCausalLM"),
)
MIXTRAL = Family(
    config=MixtralConfig,
    model_types={"mixtral": {"rope_parameters": {"rope_theta": 1e6}}},
    export_settings=exported_as("MixtralForCausalLM"),
    fixed_keys=lambda _: {"router_jitter_noise": 0},
    aliases={"num_experts": "num_local_experts"},
    stored_modules={
        "mlp.gate": "block_sparse_moe.gate",
        "mlp.experts.gate_proj": "block_sparse_moe.experts.{}.w1",
        "mlp.experts.down_proj": "block_sparse_moe.experts.{}.w2",
        "mlp.experts.up_proj": "block_sparse_moe.experts.{}.w3",
    },
)
