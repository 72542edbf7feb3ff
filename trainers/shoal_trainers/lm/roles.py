"""Parameter roles. A layer gives each of its NNX variables one, as `role` metadata.

Sharding, precision, freezing, loading and export go by role, never by a parameter's name. A LoRA
adapter's two factors have the role of the weight that they adapt, and PEFT's names.
"""

from collections.abc import Mapping
from enum import Enum, auto


class Role(Enum):
    EMBEDDING = auto()
    LM_HEAD = auto()
    NORM = auto()
    BIAS = auto()

    ATTENTION_SHARED = auto()  # a projection that query heads share: MLA's latents, GQA's k and v
    ATTENTION_HEADS = auto()  # a projection with separate outputs for each query head
    ATTENTION_HEADS_BIAS = auto()
    ATTENTION_HEADS_NORM = auto()  # one norm over all query heads
    ATTENTION_OUT = auto()

    FFN_IN = auto()  # the gate and up projections of a dense layer or of shared experts
    FFN_IN_BIAS = auto()
    FFN_OUT = auto()
    EXPERT_IN = auto()  # the same for routed experts, stacked along a leading axis
    EXPERT_OUT = auto()
    ROUTER = auto()
    ROUTER_BIAS = auto()  # moved by the load-balancing rule, not by gradients

    MTP_PROJECTION = auto()  # merges a token's embedding with the hidden state before it

    INDEXER_QK = auto()
    INDEXER_HEAD_WEIGHTS = auto()
    INDEXER_NORM = auto()

    @property
    def keeps_param_dtype(self) -> bool:
        """Tells whether the parameter is used as stored, without a cast to the compute dtype."""
        return self in _UNCAST


Roles = Mapping[str, Role]  # by the parameter's dotted path

INDEXER_ROLES = frozenset({Role.INDEXER_QK, Role.INDEXER_HEAD_WEIGHTS, Role.INDEXER_NORM})
EXPERT_ROLES = frozenset({Role.EXPERT_IN, Role.EXPERT_OUT})
FEED_FORWARD_ROLES = EXPERT_ROLES | {Role.FFN_IN, Role.FFN_OUT}
ADAPTABLE_ROLES = FEED_FORWARD_ROLES | {
    Role.ATTENTION_SHARED,
    Role.ATTENTION_HEADS,
    Role.ATTENTION_OUT,
}
# Muon leaves these matrices to AdamW.
NOT_HIDDEN_ROLES = frozenset({Role.EMBEDDING, Role.LM_HEAD, Role.ROUTER})
_UNCAST = frozenset(
    {
        Role.EMBEDDING,  # its gradient accumulates a row for each occurrence of a token
        Role.NORM,
        Role.BIAS,
        Role.ATTENTION_HEADS_BIAS,
        Role.ATTENTION_HEADS_NORM,
        Role.FFN_IN_BIAS,
        Role.ROUTER,
        Role.ROUTER_BIAS,
        Role.INDEXER_HEAD_WEIGHTS,
        Role.INDEXER_NORM,
    }
)


def adapter_paths(weight: str) -> tuple[str, str]:
    """Returns the paths that LoRA's factors A [rank, in] and B [out, rank] of a weight have."""
    module = weight.removesuffix(".weight")
    return f"{module}.lora_A.weight", f"{module}.lora_B.weight"


def adapted_weight(path: str) -> str | None:
    """Returns the path of the weight that a LoRA factor adapts, and None for other parameters."""
    weight = f"{path.rsplit('.', 2)[0]}.weight"
    return weight if path in adapter_paths(weight) else None
