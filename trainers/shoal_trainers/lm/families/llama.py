"""Llama, and the many models in its layout, such as SmolLM2: dense, with grouped queries."""

from typing import Literal

from pydantic import PositiveInt

from shoal_trainers.lm.families.base import Family
from shoal_trainers.lm.families.gqa import BiasedGqaConfig, exported_as


class LlamaConfig(BiasedGqaConfig):
    model_type: Literal["llama"] = "llama"
    vocab_size: PositiveInt = 32_000
    hidden_size: PositiveInt = 4096
    num_hidden_layers: PositiveInt = 32
    max_position_embeddings: PositiveInt = 2048
    intermediate_size: PositiveInt = 11_008
    mlp_bias: bool = False

    @property
    def feed_forward_bias(self) -> bool:
        return self.mlp_bias


LLAMA = Family(
    config=LlamaConfig,
    model_types={"llama": {}},
    export_settings=exported_as("LlamaForCausalLM"),
)
