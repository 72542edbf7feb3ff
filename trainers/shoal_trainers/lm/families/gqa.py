"""What the families with grouped-query attention have in common."""

from collections.abc import Callable
from dataclasses import replace
from typing import Self

from pydantic import model_validator

from shoal.job.limits import NonNegative
from shoal_trainers.lm.architecture import GqaSpec, IndexerSpec, ModelConfig, MoeSpec
from shoal_trainers.lm.families.base import Settings
from shoal_trainers.lm.limits import Heads, Span


class GqaConfig(ModelConfig):
    num_attention_heads: Heads = 32
    num_key_value_heads: Heads | None = None  # one for each query head
    head_dim: Heads | None = None  # hidden_size / num_attention_heads

    use_indexer: bool = False
    indexer_n_heads: Heads | None = None  # half the attention's heads, as in DeepSeek-V3.2
    indexer_head_dim: Heads | None = None  # the attention's
    indexer_topk: Span = 2048

    @property
    def attention(self) -> GqaSpec:
        """Returns plain attention. A family replaces the parts in which it differs."""
        head_dim = self.head_dim or max(1, self.hidden_size // self.num_attention_heads)
        kv_heads = self.num_key_value_heads or self.num_attention_heads
        return GqaSpec(kv_heads, head_dim, head_dim, head_dim**-0.5, False, False)

    @property
    def indexer(self) -> IndexerSpec | None:
        if not self.use_indexer:
            return None
        heads = self.indexer_n_heads or max(1, self.num_attention_heads // 2)
        head_dim = self.indexer_head_dim or -(-self.attention.head_dim // 4) * 4
        return IndexerSpec(heads, head_dim, self.indexer_topk, rotary_dim=head_dim // 2)

    @model_validator(mode="after")
    def _check_shapes(self) -> Self:
        heads, attention, moe = self.num_attention_heads, self.attention, self.moe
        self._require("head_dim", attention.head_dim % 2 == 0, "should be even")
        self._require(
            "num_key_value_heads",
            heads % attention.num_kv_heads == 0,
            f"should divide model.num_attention_heads = {heads}",
        )
        self._require(
            "indexer_head_dim",
            not self.indexer or self.indexer.head_dim % 4 == 0,
            "should be a multiple of 4, since RoPE turns the pairs in its first half",
        )
        if any(self.routed_layers):
            self._require(
                "num_experts_per_tok",
                moe.top_k <= moe.num_experts,
                f"should be at most model.{self.experts_key} = {moe.num_experts}",
            )
        return self


class BiasedGqaConfig(GqaConfig):
    """One key switches on a bias in all four projections."""

    attention_bias: bool = False

    @property
    def attention(self) -> GqaSpec:
        bias = self.attention_bias
        return replace(super().attention, qkv_bias=bias, output_bias=bias)


class SoftmaxMoeConfig(GqaConfig):
    """A softmax router, which an auxiliary loss keeps balanced."""

    router_aux_loss_coef: NonNegative | None = 1e-3

    def _softmax_moe(self, num_experts: int, top_k: int, size: int, normalize: bool) -> MoeSpec:
        weight = self.router_aux_loss_coef or 0.0
        return MoeSpec(num_experts, top_k, size, "softmax", normalize, balance_loss_weight=weight)


def exported_as(architecture: str) -> Callable[[GqaConfig, Settings], Settings]:
    def export_settings(config: GqaConfig, settings: Settings) -> Settings:
        return settings | {
            "architectures": [architecture],
            "head_dim": config.attention.head_dim,
            "num_key_value_heads": config.attention.num_kv_heads,
        }

    return export_settings
