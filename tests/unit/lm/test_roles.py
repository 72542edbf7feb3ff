"""Parameter roles, and what follows from them. The JSON file holds what commit 650078a gave."""

import json
import re
from pathlib import Path

import pytest

from shoal_trainers.lm.config import LmConfig
from shoal_trainers.lm.model.abstract import AbstractDecoder
from shoal_trainers.lm.parallel.sharding import partition
from shoal_trainers.lm.roles import Role
from support.jobs import TINY_MODEL, TINY_QWEN

RELEASED = json.loads(Path(__file__).with_name("released_sharding.json").read_text())
MODELS = {
    "deepseek": TINY_MODEL | {"first_k_dense_replace": 1, "attention_bias": True},
    "deepseek without a query latent": TINY_MODEL | {"use_indexer": False, "q_lora_rank": None},
    "qwen3": TINY_QWEN,
}
# Each pattern matches a whole path, after `stacks.N.`.
PATHS = {
    Role.EMBEDDING: r"embed_tokens.weight",
    Role.LM_HEAD: r"lm_head.weight",
    Role.NORM: r"(self_attn\.)?\w*norm.weight",
    Role.BIAS: r"self_attn.(q_a_proj|kv_a_proj_with_mqa|[kvo]_proj).bias",
    Role.ATTENTION_SHARED: r"self_attn.(q_a_proj|kv_a_proj_with_mqa|[kv]_proj).weight",
    Role.ATTENTION_HEADS: r"self_attn.(q|q_b|kv_b)_proj.weight",
    Role.ATTENTION_HEADS_BIAS: r"self_attn.q_proj.bias",
    Role.ATTENTION_OUT: r"self_attn.o_proj.weight",
    Role.FFN_IN: r"mlp.(shared_experts.)?(gate|up)_proj.weight",
    Role.FFN_OUT: r"mlp.(shared_experts.)?down_proj.weight",
    Role.EXPERT_IN: r"mlp.experts.(gate|up)_proj.weight",
    Role.EXPERT_OUT: r"mlp.experts.down_proj.weight",
    Role.ROUTER: r"mlp.gate.weight",
    Role.ROUTER_BIAS: r"mlp.gate.e_score_correction_bias",
    Role.INDEXER_QK: r"self_attn.indexer.(wq_b|wk).weight",
    Role.INDEXER_HEAD_WEIGHTS: r"self_attn.indexer.weights_proj.weight",
    Role.INDEXER_NORM: r"self_attn.indexer.k_norm.(weight|bias)",
}


def described(spec):
    return " | ".join(axes if isinstance(axes, str) else " ".join(axes or "-") for axes in spec)


@pytest.mark.parametrize("name", MODELS)
def test_each_parameter_has_its_role_and_the_released_sharding_and_precision(name):
    config = LmConfig(model=MODELS[name], objective={}).model
    decoder, found = AbstractDecoder(config), {}
    for path, role in decoder.roles.items():
        within_layer = re.sub(r"^stacks\.\d+\.", "", path)
        assert [r for r in PATHS if re.fullmatch(PATHS[r], within_layer)] == [role], path
        spec = partition(path, role, decoder.shapes[path].ndim, config)
        found[path] = f"{'stored' if role.keeps_param_dtype else 'cast'}: {described(spec)}"
    assert found == RELEASED[name]
