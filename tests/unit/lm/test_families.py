"""The family records. The JSON file holds what commit 650078a gave, which a resume compares."""

import json
import subprocess
from pathlib import Path

import pytest

import shoal
from shoal.driver.preflight import check_job
from shoal.job.overrides import merged
from shoal.job.section import explained
from shoal_trainers.lm.config import LmConfig
from shoal_trainers.lm.families import FAMILIES
from shoal_trainers.lm.hf.export import config_json
from support.hub_folders import case_job
from support.jobs import CONFORMANCE, ROOT

RELEASED = json.loads(Path(__file__).with_name("released_defaults.json").read_text())
RELEASED |= {
    model_type: RELEASED["deepseek_v32"] | {"model_type": model_type, "use_indexer": False}
    for model_type in ("deepseek_v3", "kimi_k2")
}


@pytest.mark.parametrize("model_type", RELEASED)
def test_model_keys_and_their_defaults_are_the_released_ones(model_type):
    config = LmConfig(model={"model_type": model_type}, objective={})
    dumped = config.model_dump(mode="json")["model"]
    assert merged(dumped, RELEASED[model_type]) == dumped


@pytest.mark.parametrize("model_type", FAMILIES)
def test_a_record_names_only_keys_that_its_config_has(model_type):
    family = FAMILIES[model_type]
    named = {*family.aliases.values()}
    if any(family.config().routed_layers):
        named |= {family.config.experts_key, family.config.expert_size_key}
    named |= {*family.supersedes, *family.supersedes.values()}
    assert named | family.model_types[model_type].keys() <= family.config.model_fields.keys()
    assert not family.fixed_keys({}).keys() & family.config.model_fields.keys()


def parsed(**settings):
    with explained():
        return LmConfig(model=settings, objective={}).model


@pytest.mark.parametrize(
    ("settings", "kinds"),
    [
        ({"indexer_types": ["full", "shared", "shared", "full", "full"]}, "FSSFF"),
        ({"index_topk_pattern": "FSFSS"}, "FSFSS"),
        ({"index_topk_freq": 2}, "FFSFS"),
        ({"index_topk_freq": 4, "index_skip_topk_offset": 1}, "FSSSF"),
    ],
)
def test_glm_shares_indexers_by_each_of_transformers_three_keys(settings, kinds):
    config = parsed(model_type="glm_moe_dsa", num_hidden_layers=5, **settings)
    assert config.shared_indexer_layers == [kind == "S" for kind in kinds]


def test_a_job_may_keep_a_checkpoints_first_layers_or_move_its_windows():
    def windows(**settings):
        return parsed(pretrained=str(CONFORMANCE / "qwen3/model"), **settings).sliding_windows

    assert windows() == [6, None, 6]
    assert windows(num_hidden_layers=2) == [6, None]
    assert windows(max_window_layers=1) == [None, 6, 6]
    assert windows(use_sliding_window=False) == [None] * 3


@pytest.mark.parametrize(
    ("model_type", "settings", "message"),
    [
        ("llama", {"sliding_window": 8}, "model.sliding_window = 8: .* belongs to mistral"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor = 0.5: only 1"),
        ("llama", {"rope_interleaved": True}, "model.rope_interleaved = True"),
        ("llama", {"hidden_act": "gelu"}, "model.hidden_act = 'gelu'"),
        ("llama", {"rope_scaling": {"type": "longrope", "long_factor": [1]}}, "= 'longrope': only"),
        ("llama", {"rope_scaling": {"type": "llama3", "factor": 8}}, "low_freq_factor = None"),
        ("llama", {"use_indexer": True, "indexer_head_dim": 6}, "indexer_head_dim = 6: .* of 4"),
        ("mistral", {"layer_types": ["full_attention"] * 32}, "model.layer_types"),
        ("mistral", {"mlp_bias": True}, "model.mlp_bias = True"),
        ("mixtral", {"router_jitter_noise": 0.1}, "model.router_jitter_noise = 0.1"),
        ("mixtral", {"num_experts_per_tok": 9}, "at most model.num_local_experts = 8"),
        ("qwen2", {"layer_types": ["sliding_attention"] * 32}, "needs model.use_sliding_window"),
        ("qwen3", {"layer_types": ["full_attention"]}, "num_hidden_layers = 32 entries"),
        ("glm_moe_dsa", {"indexer_types": ["shared"] * 78}, "first layer needs an indexer"),
        ("glm_moe_dsa", {"indexer_rope_interleave": False}, "indexer_rope_interleave = False"),
    ],
)
def test_what_a_family_does_not_honour_is_refused_by_name(model_type, settings, message):
    with pytest.raises(shoal.JobError, match=message):
        parsed(model_type=model_type, **settings)


def test_dynamic_rope_is_refused_where_it_would_differ_from_the_default(tmp_path):
    job = case_job(tmp_path, "mistral", model={"max_position_embeddings": 17})
    with pytest.raises(shoal.JobError, match=r"data.seq_len = 18: .* dynamic is implemented up to"):
        check_job(job)


@pytest.mark.extended
def test_sizes_have_transformers_defaults():
    program = (
        "import json, sys, transformers;"
        "print(json.dumps([transformers.AutoConfig.for_model(t).to_dict() for t in sys.argv[1:]]))"
    )
    model_types = [name for name in FAMILIES if name not in RELEASED]
    command = [ROOT / ".venv-torch/bin/python", "-c", program, *model_types]
    for theirs in json.loads(subprocess.check_output(command)):
        ours = config_json(parsed(model_type=theirs["model_type"]))
        chosen_by_shoal = {"bos_token_id", "eos_token_id", "dtype", "num_nextn_predict_layers"}
        keys = [
            k
            for k in ours.keys() & theirs.keys() - chosen_by_shoal
            if None not in (ours[k], theirs[k])
        ]
        theirs["rope_parameters"].pop("partial_rotary_factor", None)
        assert len(keys) > 12
        assert {key: ours[key] for key in keys} == {key: theirs[key] for key in keys}
