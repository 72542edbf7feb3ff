import shutil

import pytest
from huggingface_hub import constants, hf_api

from support.jobs import CONFORMANCE, ROOT
from support.stand_in_hub import StandInHub


@pytest.fixture
def folder(tmp_path):
    """A tiny Llama, with a tokenizer's files and some that nobody needs."""
    model = shutil.copytree(CONFORMANCE / "llama/model", tmp_path / "model")
    shutil.copytree(ROOT / "tests/stored/format-1-stopped/tokenizer", model, dirs_exist_ok=True)
    for unused in ("README.md", "consolidated.safetensors", "pytorch_model.bin"):
        (model / unused).write_text("unused")
    return model


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with StandInHub() as started:
        settings = {
            "ENDPOINT": started.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": started.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "hub-cache"),
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_OFFLINE": False,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(hf_api.api, "endpoint", started.url)
        yield started
