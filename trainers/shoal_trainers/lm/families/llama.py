"""Llama, and the many models in its layout, such as SmolLM2: dense, with grouped queries."""

from typing import Literal

from shoal.job.limits import Length, Size
from shoal_trainers.lm.families.base import Family
from shoal_trainers.lm.families.gqa import BiasedGqaConfig, exported_as
from shoal_trainers.lm.limits import Layers, Span


class LlamaConfig(BiasedGqaConfig):
    model_type: Literal["llama"] = "llama"
    vocab_size: Length = 32_000
    hidden_size: Size = 4096
    num_hidden_layers: Layers = 32
    max_position_embeddings: Span = 2048
    intermediate_size: Size = 11_008
    mlp_bias: bool = False

    @property
    def feed_forward_bias(self) -> bool:
        return self.mlp_bias


LLAMA = Family(
    config=LlamaConfig,
    model_types={"llama": {}},
    export_settings=exported_as("LlamaForCausalLM"),
)
