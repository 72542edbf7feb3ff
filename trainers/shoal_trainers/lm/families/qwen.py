"""Qwen2, with biased projections; Qwen3, with QK-norm; and Qwen3-MoE, with a softmax router."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Literal, Self

from pydantic import model_validator

from shoal.job.limits import LIMITED, Index, Length, Size
from shoal_trainers.lm.architecture import GqaSpec, MoeSpec
from shoal_trainers.lm.families.base import Family, Settings
from shoal_trainers.lm.families.gqa import BiasedGqaConfig, GqaConfig, SoftmaxMoeConfig, exported_as
from shoal_trainers.lm.limits import Experts, ExpertsOrZero, Heads, Layers, Span
from shoal_trainers.lm.model_blocks import IdleKeys


class _QwenKeys(GqaConfig):
    vocab_size: Length = 151_936
    max_position_embeddings: Span = 32_768
    use_sliding_window: bool = False
    sliding_window: Span | None = 4096

    @property
    def sliding_windows(self) -> list[int | None]:
        return [self.sliding_window if self.use_sliding_window else None] * self.num_hidden_layers

    def idle_keys(self) -> Iterator[IdleKeys]:
        yield from super().idle_keys()
        if not self.use_sliding_window:
            yield IdleKeys(["sliding_window"], "model.use_sliding_window is false")
        elif self.sliding_window is None:
            yield IdleKeys(["use_sliding_window"], "model.sliding_window is null")


class _DenseQwenKeys(_QwenKeys):
    """Each layer may have the window or not."""

    hidden_size: Size = 4096
    num_hidden_layers: Layers = 32
    num_key_value_heads: Heads | None = 32
    max_window_layers: Index = 28  # despite the name, the first layer with a window
    layer_types: tuple[Literal["full_attention", "sliding_attention"], ...] | None = None
    intermediate_size: Size = 22_016

    @property
    def sliding_windows(self) -> list[int | None]:
        slides = [kind == "sliding_attention" for kind in self.layer_types or ()]
        slides = slides or [n >= self.max_window_layers for n in range(self.num_hidden_layers)]
        return [w if on else None for w, on in zip(super().sliding_windows, slides, strict=False)]

    def idle_keys(self) -> Iterator[IdleKeys]:
        yield from super().idle_keys()
        if not self.use_sliding_window:
            yield IdleKeys(["max_window_layers"], "model.use_sliding_window is false")
        elif self.sliding_window and not any(self.sliding_windows):
            reason = "model.max_window_layers or model.layer_types gives no layer a window"
            yield IdleKeys(["use_sliding_window", "sliding_window"], reason)
        elif self.layer_types:
            yield IdleKeys(["max_window_layers"], "model.layer_types takes its place")

    @model_validator(mode="after")
    def _check_layer_types(self) -> Self:
        self._require_one_for_each_layer("layer_types")
        self._require(
            "layer_types",
            "sliding_attention" not in (self.layer_types or ()) or any(self.sliding_windows),
            "needs model.use_sliding_window: true, and a model.sliding_window",
        )
        return self


class Qwen2Config(_DenseQwenKeys):
    model_type: Literal["qwen2"] = "qwen2"

    @property
    def attention(self) -> GqaSpec:
        return replace(super().attention, qkv_bias=True)


class Qwen3Config(_DenseQwenKeys, BiasedGqaConfig):
    model_type: Literal["qwen3"] = "qwen3"
    head_dim: Heads | None = 128

    @property
    def attention(self) -> GqaSpec:
        return replace(super().attention, qk_norm="head")


class Qwen3MoeConfig(_QwenKeys, BiasedGqaConfig, SoftmaxMoeConfig):
    renamed = {**GqaConfig.renamed, "n_routed_experts": "num_experts"}  # noqa: RUF012
    experts_key = "num_experts"

    model_type: Literal["qwen3_moe"] = "qwen3_moe"
    hidden_size: Size = 2048
    num_hidden_layers: Layers = 24
    num_key_value_heads: Heads | None = 4

    intermediate_size: Size = 6144
    decoder_sparse_step: Span = 1
    mlp_only_layers: Annotated[tuple[Index, ...], LIMITED] | None = None
    moe_intermediate_size: Size = 768
    num_experts: ExpertsOrZero = 128
    num_experts_per_tok: Experts = 8
    norm_topk_prob: bool = False

    @property
    def attention(self) -> GqaSpec:
        return replace(super().attention, qk_norm="head")

    @property
    def moe(self) -> MoeSpec:
        sizes = self.num_experts, self.num_experts_per_tok, self.moe_intermediate_size
        return self._softmax_moe(*sizes, normalize=self.norm_topk_prob)

    @property
    def routed_layers(self) -> list[bool]:
        dense, step = set(self.mlp_only_layers or ()), self.decoder_sparse_step
        layers = range(self.num_hidden_layers)
        return [self.num_experts > 0 and n not in dense and (n + 1) % step == 0 for n in layers]

    def idle_keys(self) -> Iterator[IdleKeys]:
        yield from super().idle_keys()
        if not any(self.routed_layers):
            keys = (
                ["num_experts"] if self.num_experts else ["decoder_sparse_step", "mlp_only_layers"]
            )
            keys += ["num_experts_per_tok", "moe_intermediate_size", "norm_topk_prob"]
            keys += ["router_aux_loss_coef"]
            yield IdleKeys(keys, "no layer has experts")


def _fixed_moe_keys(_: Settings) -> Settings:
    return {
        "scoring_func": "softmax",
        "use_qk_norm": True,
        "qkv_bias": False,
        "shared_expert_intermediate_size": 0,
        "n_shared_experts": 0,
    }


_WINDOW_KEYS = dict.fromkeys(("use_sliding_window", "max_window_layers"), "layer_types")

QWEN2 = Family(
    config=Qwen2Config,
    model_types={"qwen2": {}},
    export_settings=exported_as("Qwen2ForCausalLM"),
    supersedes=_WINDOW_KEYS,
)
QWEN3 = Family(
    config=Qwen3Config,
    model_types={"qwen3": {}},
    export_settings=exported_as("Qwen3ForCausalLM"),
    supersedes=_WINDOW_KEYS,
)
QWEN3_MOE = Family(
    config=Qwen3MoeConfig,
    model_types={"qwen3_moe": {}},
    export_settings=exported_as("Qwen3MoeForCausalLM"),
    fixed_keys=_fixed_moe_keys,
    aliases={"num_local_experts": "num_experts"},
)
