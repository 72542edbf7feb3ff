"""DeepSeek-V3, V3.2 and Kimi K2: latent attention, a sigmoid router with a bias, shared experts."""

from collections.abc import Iterator
from typing import Literal, Self

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from shoal.errors import JobError
from shoal_trainers.lm.architecture import IdleKeys, IndexerSpec, MlaSpec, ModelConfig, MoeSpec
from shoal_trainers.lm.families.base import Family, Settings, Shapes

WITH_INDEXER = "deepseek_v32"
_INDEXER_SPELLINGS = {
    "index_n_heads": "indexer_n_heads",
    "index_head_dim": "indexer_head_dim",
    "index_topk": "indexer_topk",
}
_ROUTING = {"scoring_func": "sigmoid", "topk_method": "noaux_tc"}


class DeepseekConfig(ModelConfig):
    renamed = _INDEXER_SPELLINGS | {"use_sparse_indexer": "use_indexer"}
    experts_key = "n_routed_experts"

    model_type: Literal["deepseek_v32", "deepseek_v3", "kimi_k2"] = "deepseek_v32"
    vocab_size: PositiveInt = 129_280
    hidden_size: PositiveInt = 7168
    num_hidden_layers: PositiveInt = 61

    num_attention_heads: PositiveInt = 128
    q_lora_rank: PositiveInt | None = 1536
    kv_lora_rank: PositiveInt = 512
    qk_nope_head_dim: PositiveInt = 128
    qk_rope_head_dim: PositiveInt = 64
    v_head_dim: PositiveInt = 128
    max_position_embeddings: PositiveInt = 163_840
    rope_interleave: bool = True

    use_indexer: bool = True
    indexer_n_heads: PositiveInt = 64
    indexer_head_dim: PositiveInt = 128
    indexer_topk: PositiveInt = 2048

    intermediate_size: PositiveInt = 18_432
    first_k_dense_replace: NonNegativeInt = 3
    mlp_layer_types: tuple[Literal["dense", "sparse"], ...] | None = None
    moe_intermediate_size: PositiveInt = 2048
    n_routed_experts: PositiveInt = 256
    num_experts_per_tok: PositiveInt = 8
    n_shared_experts: NonNegativeInt = 1
    n_group: PositiveInt = 8
    topk_group: PositiveInt = 4
    norm_topk_prob: bool = True
    routed_scaling_factor: PositiveFloat = 2.5

    @property
    def attention(self) -> MlaSpec:
        return MlaSpec(
            q_lora_rank=self.q_lora_rank,
            kv_lora_rank=self.kv_lora_rank,
            qk_nope_head_dim=self.qk_nope_head_dim,
            qk_rope_head_dim=self.qk_rope_head_dim,
            v_head_dim=self.v_head_dim,
            rope_interleave=self.rope_interleave,
        )

    @property
    def indexer(self) -> IndexerSpec | None:
        spec = IndexerSpec(self.indexer_n_heads, self.indexer_head_dim, self.indexer_topk)
        return spec if self.use_indexer else None

    @property
    def moe(self) -> MoeSpec:
        return MoeSpec(
            num_experts=self.n_routed_experts,
            top_k=self.num_experts_per_tok,
            intermediate_size=self.moe_intermediate_size,
            scoring="sigmoid",
            normalize_gates=self.norm_topk_prob,
            gate_scale=self.routed_scaling_factor,
            router_bias=True,
            num_groups=self.n_group,
            topk_groups=self.topk_group,
            shared_intermediate_size=self.n_shared_experts * self.moe_intermediate_size,
        )

    @property
    def routed_layers(self) -> list[bool]:
        if self.mlp_layer_types:
            return [kind == "sparse" for kind in self.mlp_layer_types]
        return self._after_first_k

    @property
    def _after_first_k(self) -> list[bool]:
        return [layer >= self.first_k_dense_replace for layer in range(self.num_hidden_layers)]

    def idle_keys(self) -> Iterator[IdleKeys]:
        yield from super().idle_keys()
        if not self.use_indexer:
            yield IdleKeys([*_INDEXER_SPELLINGS.values()], "model.use_indexer is false")
        if self.routed_layers != self._after_first_k:
            yield IdleKeys(["first_k_dense_replace"], "model.mlp_layer_types takes its place")
        if not any(self.routed_layers):
            keys = ["n_routed_experts", "num_experts_per_tok", "moe_intermediate_size"]
            keys += ["n_shared_experts", "n_group", "topk_group"]
            keys += ["norm_topk_prob", "routed_scaling_factor"]
            yield IdleKeys(keys, "no layer has experts")

    @model_validator(mode="after")
    def _check_shapes(self) -> Self:
        layers, rope_dim = self.num_hidden_layers, self.qk_rope_head_dim
        self._require("qk_rope_head_dim", rope_dim % 2 == 0, "should be even")
        if self.use_indexer:
            for key in ("q_lora_rank", "rope_interleave"):
                self._require(key, bool(getattr(self, key)), "needs model.use_indexer: false")
            self._require(
                "indexer_head_dim",
                self.indexer_head_dim >= rope_dim,
                f"should be at least model.qk_rope_head_dim = {rope_dim}",
            )
        self._require(
            "mlp_layer_types",
            len(self.routed_layers) == layers,
            f"should have model.num_hidden_layers = {layers} entries",
        )
        if any(self.routed_layers):
            experts, groups = self.n_routed_experts, self.n_group
            eligible = experts // groups * self.topk_group
            self._require(
                "n_group",
                experts % groups == 0,
                f"should divide model.n_routed_experts = {experts}; 1 means no groups",
            )
            self._require(
                "topk_group",
                self.topk_group <= groups,
                f"should be at most model.n_group = {groups}",
            )
            self._require(
                "num_experts_per_tok",
                self.num_experts_per_tok <= eligible,
                f"should be at most {eligible}, the experts in model.topk_group = "
                f"{self.topk_group} of model.n_group = {groups} groups",
            )
        return self


def _fixed_keys(settings: Settings) -> Settings:
    default_heads = DeepseekConfig.model_fields["num_attention_heads"].default
    return _ROUTING | {
        "use_sliding_window": False,
        "sliding_window": None,
        "num_key_value_heads": settings.get("num_attention_heads", default_heads),
    }


def _export_settings(config: DeepseekConfig, settings: Settings) -> Settings:
    """Exports as `deepseek_v32` with an indexer, and else as `deepseek_v3`, Kimi K2 included."""
    indexer = {theirs: settings.pop(ours) for theirs, ours in _INDEXER_SPELLINGS.items()}
    routed = config.routed_layers
    del settings["use_indexer"], settings["mlp_layer_types"]
    settings |= _ROUTING | {
        "first_k_dense_replace": [*routed, True].index(True),
        "num_key_value_heads": config.num_attention_heads,
        "num_nextn_predict_layers": 0,
    }
    if config.use_indexer:
        settings |= indexer | {"mlp_layer_types": ["sparse" if r else "dense" for r in routed]}
        return settings | {"model_type": WITH_INDEXER, "architectures": ["DeepseekV32ForCausalLM"]}
    if routed != sorted(routed):
        raise JobError(
            f"model.mlp_layer_types = {list(config.mlp_layer_types or ())}: without an indexer "
            "the format has no way to say that a dense layer follows a sparse one"
        )
    return settings | {"model_type": "deepseek_v3", "architectures": ["DeepseekV3ForCausalLM"]}


def _empty_tensors(config: DeepseekConfig) -> Shapes:
    """Returns shared experts of width zero if there are none, since transformers expects them."""
    if config.n_shared_experts:
        return {}
    hidden = config.hidden_size
    return {
        f"model.layers.{layer}.mlp.shared_experts.{matrix}_proj.weight": shape
        for layer, routed in enumerate(config.routed_layers)
        if routed
        for matrix, shape in {"gate": (0, hidden), "up": (0, hidden), "down": (hidden, 0)}.items()
    }


FAMILY = Family(
    config=DeepseekConfig,
    model_types={
        WITH_INDEXER: {},
        "deepseek_v3": {"use_indexer": False},
        "kimi_k2": {"use_indexer": False},
    },
    fixed_keys=_fixed_keys,
    export_settings=_export_settings,
    aliases={"num_experts": "n_routed_experts", "num_local_experts": "n_routed_experts"},
    hf_spellings=_INDEXER_SPELLINGS,
    supersedes={"first_k_dense_replace": "mlp_layer_types"},
    empty_tensors=_empty_tensors,
)
