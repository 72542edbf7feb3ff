"""The published models that tests use. The Makefile downloads them, as tests run offline."""

import pytest
from huggingface_hub import try_to_load_from_cache

from support.jobs import ROOT

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
PUBLISHED = ROOT / "tests/published"  # what PyTorch gets from them


def _needs(model, target):
    reason = f"{model} was not tested: `make {target}` did not download it"
    return pytest.mark.skipif(not try_to_load_from_cache(model, "model.safetensors"), reason=reason)


needs_smollm2, needs_granite = _needs(SMOLLM2, "smollm2"), _needs(GRANITE, "granite")

_MARKS = {
    "smollm2": [pytest.mark.long, needs_smollm2],
    "granite": [pytest.mark.extended, needs_granite],
}


def shipped_job(path):
    """Makes a test's parameter of a job file, in the tier that downloads the model it names."""
    return pytest.param(path, marks=_MARKS.get(path.name.partition("-")[0], ()), id=path.name)
