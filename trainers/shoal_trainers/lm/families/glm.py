"""GLM-4.5, with grouped queries and partial RoPE, and GLM-5, whose layers can share an indexer."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from shoal.job.limits import Index, Length, Positive, Size
from shoal_trainers.lm.architecture import GqaSpec, IndexerSpec
from shoal_trainers.lm.families import deepseek
from shoal_trainers.lm.families.base import Family, Settings
from shoal_trainers.lm.families.deepseek_moe import (
    ALIASES,
    ROUTING,
    DeepseekMoeConfig,
    empty_shared_experts,
)
from shoal_trainers.lm.families.gqa import GqaConfig, exported_as
from shoal_trainers.lm.limits import Experts, Heads, Layers, Offset, Span
from shoal_trainers.lm.model_blocks import IdleKeys

_IndexerTypes = tuple[Literal["full", "shared"], ...]
_PERIOD_KEYS = ("index_topk_freq", "index_skip_topk_offset")
_SHARING_KEYS = ("indexer_types", "index_topk_pattern", *_PERIOD_KEYS)  # the first one set wins


class Glm4MoeConfig(GqaConfig, DeepseekMoeConfig):
    model_type: Literal["glm4_moe"] = "glm4_moe"
    vocab_size: Length = 151_552
    hidden_size: Size = 4096
    num_hidden_layers: Layers = 46
    rms_norm_eps: Positive = 1e-5

    num_attention_heads: Heads = 96
    num_key_value_heads: Heads | None = 8
    attention_bias: bool = False
    use_qk_norm: bool = False
    max_position_embeddings: Span = 131_072
    partial_rotary_factor: float = Field(0.5, gt=0, le=1)

    intermediate_size: Size = 10_944
    first_k_dense_replace: Index = 1
    moe_intermediate_size: Size = 1408
    n_routed_experts: Experts = 128
    n_group: Experts = 1
    topk_group: Experts = 1
    routed_scaling_factor: Positive = 1.0

    @property
    def attention(self) -> GqaSpec:
        plain = super().attention
        return replace(
            plain,
            rotary_dim=int(plain.head_dim * self.partial_rotary_factor),
            qkv_bias=self.attention_bias,
            qk_norm="head" if self.use_qk_norm else None,
        )

    @model_validator(mode="after")
    def _check_rotary_dim(self) -> Self:
        self._require("partial_rotary_factor", self.attention.rotary_dim > 0, "leaves RoPE nothing")
        return self


class GlmMoeDsaConfig(deepseek.MlaConfig):
    model_type: Literal["glm_moe_dsa"] = "glm_moe_dsa"
    vocab_size: Length = 154_880
    hidden_size: Size = 6144
    num_hidden_layers: Layers = 78
    rms_norm_eps: Positive = 1e-5

    num_attention_heads: Heads = 64
    q_lora_rank: Size | None = 2048
    qk_nope_head_dim: Heads = 192
    v_head_dim: Heads = 256
    max_position_embeddings: Span = 202_752

    indexer_n_heads: Heads = 32
    indexer_types: _IndexerTypes | None = None
    index_topk_pattern: Annotated[str, Field(pattern="^[FS]+$")] | _IndexerTypes | None = None
    index_topk_freq: Span = 1
    index_skip_topk_offset: Offset = 2

    intermediate_size: Size = 12_288
    n_group: Experts = 1
    topk_group: Experts = 1

    @property
    def indexer(self) -> IndexerSpec | None:
        return (spec := super().indexer) and replace(spec, rope_interleave=True)

    @property
    def shared_indexer_layers(self) -> list[bool]:
        if kinds := self.indexer_types or self.index_topk_pattern:
            return [kind in ("shared", "S") for kind in kinds]
        period, offset = self.index_topk_freq, self.index_skip_topk_offset
        return [max(n - offset + 1, 0) % period > 0 for n in range(self.num_hidden_layers)]

    def idle_keys(self) -> Iterator[IdleKeys]:
        yield from super().idle_keys()
        if not self.use_indexer:
            yield IdleKeys(_SHARING_KEYS, "model.use_indexer is false")
        elif self.indexer_types:
            yield IdleKeys(_SHARING_KEYS[1:], "model.indexer_types takes its place")
        elif self.index_topk_pattern:
            yield IdleKeys(_PERIOD_KEYS, "model.index_topk_pattern takes its place")
        elif self.index_topk_freq == 1:
            yield IdleKeys(["index_skip_topk_offset"], "model.index_topk_freq is 1")

    @model_validator(mode="after")
    def _check_sharing(self) -> Self:
        listed = [key for key in _SHARING_KEYS[:2] if getattr(self, key)][:1]
        for key in listed:
            self._require_one_for_each_layer(key)
        self._require(
            listed[0] if listed else "index_skip_topk_offset",
            not self.shared_indexer_layers[0],
            "the first layer needs an indexer of its own",
        )
        return self


def _export_dsa(config: GlmMoeDsaConfig, settings: Settings) -> Settings:
    """Without its indexers the model is a `deepseek_v3`."""
    settings = {key: value for key, value in settings.items() if key not in _SHARING_KEYS}
    settings = deepseek.export_settings(config, settings)
    if not config.use_indexer:
        return settings
    return settings | {
        "model_type": config.model_type,
        "architectures": ["GlmMoeDsaForCausalLM"],
        "indexer_types": ["shared" if s else "full" for s in config.shared_indexer_layers],
        "indexer_rope_interleave": True,
    }


GLM4_MOE = Family(
    config=Glm4MoeConfig,
    model_types={"glm4_moe": {}},
    export_settings=exported_as("Glm4MoeForCausalLM"),
    fixed_keys=lambda _: ROUTING,
    aliases=ALIASES,
    empty_tensors=empty_shared_experts,
)
GLM_MOE_DSA = Family(
    config=GlmMoeDsaConfig,
    model_types={"glm_moe_dsa": {}},
    export_settings=_export_dsa,
    fixed_keys=lambda s: GlmMoeDsaConfig.fixed_keys(s) | {"indexer_rope_interleave": True},
    aliases=ALIASES,
    supersedes={"first_k_dense_replace": "mlp_layer_types"}
    | dict.fromkeys(_SHARING_KEYS[1:], "indexer_types"),
    empty_tensors=empty_shared_experts,
)
