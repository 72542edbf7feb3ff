"""DeepSeek-V3, V3.2 and Kimi K2: latent attention, and DeepSeekMoE after a few dense layers."""

from collections.abc import Iterator
from typing import Literal, Self

from pydantic import model_validator

from shoal.errors import JobError
from shoal.job.limits import Length, Size
from shoal_trainers.lm.architecture import IndexerSpec, MlaSpec
from shoal_trainers.lm.families.base import Family, Settings
from shoal_trainers.lm.families.deepseek_moe import (
    ALIASES,
    ROUTING,
    DeepseekMoeConfig,
    empty_shared_experts,
)
from shoal_trainers.lm.limits import Heads, Layers, Span
from shoal_trainers.lm.model_blocks import IdleKeys

WITH_INDEXER, WITHOUT_INDEXER = "deepseek_v32", ("deepseek_v3", "kimi_k2")


class MlaConfig(DeepseekMoeConfig):
    vocab_size: Length = 129_280
    hidden_size: Size = 7168
    num_hidden_layers: Layers = 61

    num_attention_heads: Heads = 128
    attention_bias: bool = False
    q_lora_rank: Size | None = 1536
    kv_lora_rank: Size = 512
    qk_nope_head_dim: Heads = 128
    qk_rope_head_dim: Heads = 64
    v_head_dim: Heads = 128
    max_position_embeddings: Span = 163_840
    rope_interleave: bool = True

    use_indexer: bool = True
    indexer_n_heads: Heads = 64
    indexer_head_dim: Heads = 128
    indexer_topk: Span = 2048

    intermediate_size: Size = 18_432
    mlp_layer_types: tuple[Literal["dense", "sparse"], ...] | None = None

    @property
    def attention(self) -> MlaSpec:
        return MlaSpec(
            q_lora_rank=self.q_lora_rank,
            kv_lora_rank=self.kv_lora_rank,
            qk_nope_head_dim=self.qk_nope_head_dim,
            qk_rope_head_dim=self.qk_rope_head_dim,
            v_head_dim=self.v_head_dim,
            rope_interleave=self.rope_interleave,
            bias=self.attention_bias,
        )

    @property
    def indexer(self) -> IndexerSpec | None:
        sizes = self.indexer_n_heads, self.indexer_head_dim, self.indexer_topk
        return IndexerSpec(*sizes, self.qk_rope_head_dim) if self.use_indexer else None

    @property
    def routed_layers(self) -> list[bool]:
        return [kind == "sparse" for kind in self.mlp_layer_types or ()] or super().routed_layers

    def idle_keys(self) -> Iterator[IdleKeys]:
        yield from super().idle_keys()
        if self.routed_layers != super().routed_layers:
            yield IdleKeys(["first_k_dense_replace"], "model.mlp_layer_types takes its place")

    @model_validator(mode="after")
    def _check_shapes(self) -> Self:
        rope_dim = self.qk_rope_head_dim
        self._require("qk_rope_head_dim", rope_dim % 2 == 0, "should be even")
        self._require_one_for_each_layer("mlp_layer_types")
        if self.use_indexer:
            for key in ("q_lora_rank", "rope_interleave"):
                self._require(
                    key,
                    bool(getattr(self, key)) or self.model_type in WITHOUT_INDEXER,
                    "needs model.use_indexer: false, or model.model_type: deepseek_v3",
                )
            self._require(
                "indexer_head_dim",
                self.indexer_head_dim >= rope_dim,
                f"should be at least model.qk_rope_head_dim = {rope_dim}",
            )
        return self

    @classmethod
    def fixed_keys(cls, settings: Settings) -> Settings:
        default_heads = cls.model_fields["num_attention_heads"].default
        return ROUTING | {"num_key_value_heads": settings.get("num_attention_heads", default_heads)}


class DeepseekConfig(MlaConfig):
    model_type: Literal["deepseek_v32", "deepseek_v3", "kimi_k2"] = "deepseek_v32"


def export_settings(config: MlaConfig, settings: Settings) -> Settings:
    """Exports as `deepseek_v32` if that can hold the model, else as `deepseek_v3`, as Kimi K2."""
    routed = config.routed_layers
    del settings["mlp_layer_types"]
    settings |= ROUTING | {
        "first_k_dense_replace": [*routed, True].index(True),
        "num_key_value_heads": config.num_attention_heads,
    }
    if config.use_indexer and config.q_lora_rank and config.rope_interleave:
        del settings["use_indexer"]
        settings |= {"mlp_layer_types": ["sparse" if r else "dense" for r in routed]}
        return settings | {"model_type": WITH_INDEXER, "architectures": ["DeepseekV32ForCausalLM"]}
    if routed != sorted(routed):
        raise JobError(
            f"model.mlp_layer_types = {list(config.mlp_layer_types or ())}: without an indexer "
            "the format has no way to say that a dense layer follows a sparse one"
        )
    return settings | {"model_type": "deepseek_v3", "architectures": ["DeepseekV3ForCausalLM"]}


DEEPSEEK = Family(
    config=DeepseekConfig,
    model_types={WITH_INDEXER: {}} | {name: {"use_indexer": False} for name in WITHOUT_INDEXER},
    export_settings=export_settings,
    fixed_keys=DeepseekConfig.fixed_keys,
    aliases=ALIASES,
    supersedes={"first_k_dense_replace": "mlp_layer_types"},
    empty_tensors=empty_shared_experts,
)
