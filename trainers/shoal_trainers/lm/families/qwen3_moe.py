"""Qwen3-MoE: grouped-query attention with QK-norm, a softmax router, and no shared experts."""

from collections.abc import Iterator
from typing import Literal, Self

from pydantic import NonNegativeInt, PositiveInt, model_validator

from shoal_trainers.lm.architecture import GqaSpec, IdleKeys, ModelConfig, MoeSpec
from shoal_trainers.lm.families.base import Family, Settings


class Qwen3MoeConfig(ModelConfig):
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
    num_experts_per_tok: PositiveInt = 8
    norm_topk_prob: bool = False

    @property
    def attention(self) -> GqaSpec:
        return GqaSpec(
            num_kv_heads=self.num_key_value_heads,
            head_dim=self.head_dim or self.hidden_size // self.num_attention_heads,
            sliding_window=self.sliding_window if self.use_sliding_window else None,
        )

    @property
    def moe(self) -> MoeSpec:
        return MoeSpec(
            num_experts=self.num_experts,
            top_k=self.num_experts_per_tok,
            intermediate_size=self.moe_intermediate_size,
            scoring="softmax",
            normalize_gates=self.norm_topk_prob,
        )

    @property
    def routed_layers(self) -> list[bool]:
        dense, step = self.mlp_only_layers or (), self.decoder_sparse_step
        layers = range(self.num_hidden_layers)
        return [self.num_experts > 0 and n not in dense and (n + 1) % step == 0 for n in layers]

    def idle_keys(self) -> Iterator[IdleKeys]:
        yield from super().idle_keys()
        if not self.use_sliding_window:
            yield IdleKeys(["sliding_window"], "model.use_sliding_window is false")
        elif self.sliding_window is None:
            yield IdleKeys(["use_sliding_window"], "model.sliding_window is null")
        if not any(self.routed_layers):
            keys = (
                ["num_experts"] if self.num_experts else ["decoder_sparse_step", "mlp_only_layers"]
            )
            keys += ["num_experts_per_tok", "moe_intermediate_size", "norm_topk_prob"]
            yield IdleKeys(keys, "no layer has experts")

    @model_validator(mode="after")
    def _check_shapes(self) -> Self:
        heads, head_dim = self.num_attention_heads, self.attention.head_dim
        self._require("use_indexer", not self.use_indexer, "needs a DeepSeek family's attention")
        self._require("head_dim", head_dim > 0 and head_dim % 2 == 0, "should be even")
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


def _fixed_keys(_: Settings) -> Settings:
    return {
        "scoring_func": "softmax",
        "use_qk_norm": True,
        "qkv_bias": False,
        "shared_expert_intermediate_size": 0,
        "n_shared_experts": 0,
    }


def _export_settings(config: Qwen3MoeConfig, settings: Settings) -> Settings:
    head_dim = config.attention.head_dim
    return settings | {"architectures": ["Qwen3MoeForCausalLM"], "head_dim": head_dim}


FAMILY = Family(
    config=Qwen3MoeConfig,
    model_types={"qwen3_moe": {}},
    fixed_keys=_fixed_keys,
    export_settings=_export_settings,
    aliases={"num_local_experts": "num_experts"},
)
