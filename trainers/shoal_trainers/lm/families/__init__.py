"""The model families. To add one, write a `Family` record and list it here."""

from shoal_trainers.lm.families import deepseek, glm, granite, llama, mistral, olmoe, qwen
from shoal_trainers.lm.families.base import Family

_RECORDS: tuple[Family, ...] = (
    deepseek.DEEPSEEK,
    glm.GLM4_MOE,
    glm.GLM_MOE_DSA,
    granite.GRANITE_MOE,
    llama.LLAMA,
    mistral.MISTRAL,
    mistral.MIXTRAL,
    olmoe.OLMOE,
    qwen.QWEN2,
    qwen.QWEN3,
    qwen.QWEN3_MOE,
)
FAMILIES = {model_type: family for family in _RECORDS for model_type in family.model_types}
DEFAULT_MODEL_TYPE = deepseek.WITH_INDEXER
