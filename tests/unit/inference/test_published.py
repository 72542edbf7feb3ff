"""Published models give the greedy reply and the loss that transformers gets from them."""

import json

import pytest

from support.jobs import ROOT
from support.processes import shoal_command
from support.published import GRANITE, SMOLLM2, needs_granite, needs_smollm2

CASES = {SMOLLM2: "smollm2-135m", GRANITE: "granite-1b-a400m"}


@pytest.fixture(autouse=True)
def _optimized_code(monkeypatch):
    monkeypatch.delenv("XLA_FLAGS")


def expected(model):
    return json.loads((ROOT / "tests/published" / CASES[model] / "expected.json").read_text())


@pytest.mark.parametrize(
    "model",
    [
        pytest.param(SMOLLM2, marks=[pytest.mark.long, needs_smollm2]),
        pytest.param(GRANITE, marks=[pytest.mark.extended, needs_granite]),
    ],
)
def test_the_greedy_reply_is_transformers(model):
    greedy = expected(model)["greedy"]
    options = ["--temperature", 0, "--max-tokens", 24, "--json"]
    done = shoal_command("generate", model, greedy.pop("prompt"), *options)
    assert json.loads(done.stdout) == greedy


@pytest.mark.long
@needs_smollm2
def test_the_loss_on_chats_is_transformers():
    done = shoal_command(
        "eval", SMOLLM2, f"chat={ROOT}/tests/published/smollm2-135m/chat.jsonl", "--json"
    )
    (found,) = json.loads(done.stdout)["sets"]
    assert found.pop("name") == "chat"
    assert found == pytest.approx(expected(SMOLLM2)["chat"], rel=1e-4)
