"""The model families. To add one, write a module with a `Family` record and list it here."""

from shoal_trainers.lm.families import deepseek, qwen3_moe
from shoal_trainers.lm.families.base import Family

FAMILIES: dict[str, Family] = {
    model_type: family
    for family in (deepseek.FAMILY, qwen3_moe.FAMILY)
    for model_type in family.model_types
}
DEFAULT_MODEL_TYPE = deepseek.WITH_INDEXER
