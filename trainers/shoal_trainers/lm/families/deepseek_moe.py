"""DeepSeekMoE, which GLM uses too: a sigmoid router with a bias and groups, and shared experts."""

from collections.abc import Iterator
from typing import Self

from pydantic import model_validator

from shoal.job.limits import Index, Positive, Size
from shoal_trainers.lm.architecture import ModelConfig, MoeSpec
from shoal_trainers.lm.families.base import Shapes
from shoal_trainers.lm.limits import Experts, ExpertsOrZero
from shoal_trainers.lm.model_blocks import IdleKeys

ROUTING = {"scoring_func": "sigmoid", "topk_method": "noaux_tc"}
ALIASES = {"num_experts": "n_routed_experts", "num_local_experts": "n_routed_experts"}


class DeepseekMoeConfig(ModelConfig):
    experts_key = "n_routed_experts"

    first_k_dense_replace: Index = 3
    moe_intermediate_size: Size = 2048
    n_routed_experts: Experts = 256
    num_experts_per_tok: Experts = 8
    n_shared_experts: ExpertsOrZero = 1
    n_group: Experts = 8
    topk_group: Experts = 4
    norm_topk_prob: bool = True
    routed_scaling_factor: Positive = 2.5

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
            balance_loss_weight=1e-4,  # beside the router bias, in DeepSeek-V3 and GLM-4.5
        )

    @property
    def routed_layers(self) -> list[bool]:
        return [layer >= self.first_k_dense_replace for layer in range(self.num_hidden_layers)]

    def idle_keys(self) -> Iterator[IdleKeys]:
        yield from super().idle_keys()
        if not any(self.routed_layers):
            keys = ["n_routed_experts", "num_experts_per_tok", "moe_intermediate_size"]
            keys += ["n_shared_experts", "n_group", "topk_group"]
            keys += ["norm_topk_prob", "routed_scaling_factor"]
            yield IdleKeys(keys, "no layer has experts")

    @model_validator(mode="after")
    def _check_groups(self) -> Self:
        if not any(self.routed_layers):
            return self
        experts, groups = self.n_routed_experts, self.n_group
        eligible = experts // groups * self.topk_group
        self._require(
            "n_group",
            experts % groups == 0,
            f"should divide model.n_routed_experts = {experts}; 1 means no groups",
        )
        self._require(
            "topk_group", self.topk_group <= groups, f"should be at most model.n_group = {groups}"
        )
        self._require(
            "num_experts_per_tok",
            self.num_experts_per_tok <= eligible,
            f"should be at most {eligible}, the experts in model.topk_group = "
            f"{self.topk_group} of model.n_group = {groups} groups",
        )
        return self


def empty_shared_experts(config: DeepseekMoeConfig) -> Shapes:
    """Returns shared experts of width zero if there are none, since transformers expects them."""
    if config.n_shared_experts:
        return {}
    hidden = config.hidden_size
    return {
        f"model.layers.{layer}.mlp.shared_experts.{matrix}_proj.weight": shape
        for stack in config.stacks
        if stack.routed
        for layer in stack.layers
        for matrix, shape in {"gate": (0, hidden), "up": (0, hidden), "down": (hidden, 0)}.items()
    }
