"""The family records. The JSON file holds what commit 650078a gave, which a resume compares."""

import json
from pathlib import Path

import pytest

from shoal.job.overrides import merged
from shoal_trainers.lm.config import MoeConfig
from shoal_trainers.lm.families import FAMILIES

RELEASED = json.loads(Path(__file__).with_name("released_defaults.json").read_text())
RELEASED |= {
    model_type: RELEASED["deepseek_v32"] | {"model_type": model_type, "use_indexer": False}
    for model_type in ("deepseek_v3", "kimi_k2")
}


@pytest.mark.parametrize("model_type", RELEASED)
def test_model_keys_and_their_defaults_are_the_released_ones(model_type):
    config = MoeConfig(model={"model_type": model_type}, objective={})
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
