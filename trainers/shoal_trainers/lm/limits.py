"""The limits on a language model's sizes, and the sizes to blame when it does not fit."""

from typing import Annotated

from pydantic import Field

from shoal.job.limits import MAX_INT32, at_most

MAX_LAYERS, MAX_MTP_MODULES = 2048, 16
MAX_HEADS = MAX_EXPERTS = 2**16
# Checking a job names each expert's tensors, and traces each stack of like layers.
MAX_EXPERTS_IN_MODEL, MAX_STACKS = 2**18, 256

Layers = Annotated[int, Field(gt=0, le=MAX_LAYERS), at_most(MAX_LAYERS)]
MtpModules = Annotated[int, Field(ge=0, le=MAX_MTP_MODULES), at_most(MAX_MTP_MODULES)]
Heads = Annotated[int, Field(gt=0, le=MAX_HEADS), at_most(MAX_HEADS)]  # or the size of one
Experts = Annotated[int, Field(gt=0, le=MAX_EXPERTS), at_most(MAX_EXPERTS)]
ExpertsOrZero = Annotated[int, Field(ge=0, le=MAX_EXPERTS), at_most(MAX_EXPERTS)]
Span = Annotated[int, Field(gt=0, le=MAX_INT32), at_most(MAX_INT32)]  # of tokens or layers
Offset = Annotated[int, Field(ge=-MAX_INT32, le=MAX_INT32), at_most(MAX_INT32)]

# Those of a mid-sized published model.
USUAL_SIZES = {
    "vocab_size": 131_072,
    "hidden_size": 2048,
    "num_hidden_layers": 16,
    "intermediate_size": 8192,
    "moe_intermediate_size": 1024,
    "n_shared_experts": 8,
    "lora.rank": 64,
    **dict.fromkeys(("n_routed_experts", "num_experts", "num_local_experts"), 64),
    **dict.fromkeys(("num_attention_heads", "indexer_n_heads"), 64),
    **dict.fromkeys(("q_lora_rank", "kv_lora_rank"), 2048),
    **dict.fromkeys(("head_dim", "indexer_head_dim", "v_head_dim"), 256),
    **dict.fromkeys(("qk_nope_head_dim", "qk_rope_head_dim"), 256),
}
