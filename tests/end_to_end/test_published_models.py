"""Published checkpoints and the recipes for them, through the real commands."""

import json
import os
import signal
import subprocess

import pytest

import shoal
from support.conformance import assert_conforms
from support.jobs import ROOT
from support.processes import Running, at_default_optimisation, metrics_of, shoal_command
from support.published import PUBLISHED, SMOLLM2, needs_granite, needs_smollm2

CHATS = PUBLISHED / "smollm2-135m/chat.jsonl"


@pytest.fixture(scope="module")
def env(tmp_path_factory):
    return at_default_optimisation(tmp_path_factory.mktemp("cache"))


def recipe(name, tmp_path, overrides):
    return shoal.load_job(ROOT / f"configs/{name}.yaml", {"run_dir": tmp_path / "run"} | overrides)


def held_out_losses(job):
    return [row["eval/loss/lm"] for row in metrics_of(job) if "eval/loss/lm" in row]


@pytest.mark.parametrize(
    "case",
    [
        pytest.param("smollm2-135m", marks=[pytest.mark.long, needs_smollm2]),
        pytest.param("granite-1b-a400m", marks=[pytest.mark.extended, needs_granite]),
    ],
)
def test_losses_and_gradient_norms_are_pytorchs(tmp_path, env, case):
    shoal_command("run", PUBLISHED / case / "job.yaml", f"run_dir={tmp_path / 'run'}", env=env)
    assert_conforms(case, shoal.Run(tmp_path / "run").metrics(), PUBLISHED)


@pytest.mark.extended
@needs_smollm2
def test_the_sparse_recipe_teaches_fresh_indexers_and_survives_a_kill(tmp_path, env):
    shorter = {
        "model": {"num_hidden_layers": 2, "indexer_topk": 32},
        "data": {"train": ROOT / "docs/concepts.md", "eval": None, "seq_len": 128},
        "stages.0.steps": 20,
        "stages.1.steps": 8,
    }
    job = recipe("smollm2-sparse", tmp_path, shorter)
    with Running(job, env=env) as running:
        status = running.until(lambda now: now["committed_step"] == 20 and now["step"] > 21)
        os.kill(status["hosts"][0]["pid"], signal.SIGKILL)
        status = running.ends_with(0)
    assert len(status["incidents"]) == 1
    assert status["replays"]["compared"] > 0
    assert status["replays"]["differences"] == []
    rows = metrics_of(job)
    assert rows[19]["loss/indexer"] < rows[0]["loss/indexer"] / 2


@pytest.mark.extended
@needs_smollm2
def test_peft_gets_the_loss_of_shoal_eval_from_a_lora_run(tmp_path, env):
    job = recipe("smollm2-lora", tmp_path, {"stages.0.steps": 5, "data.eval": None})
    with Running(job, env=env) as running:
        running.ends_with(0)
    scored = shoal_command("eval", job.run_dir, CHATS, "--json", env=env)
    [ours] = json.loads(scored.stdout)["sets"]
    shoal_command("export", job.run_dir, tmp_path / "adapter", "--adapter")
    settings = json.loads((tmp_path / "adapter/adapter_config.json").read_text())
    assert (settings["base_model_name_or_path"], len(settings["revision"])) == (SMOLLM2, 40)

    script = [ROOT / ".venv-torch/bin/python", ROOT / "tests/support/peft_chat_loss.py"]
    theirs = json.loads(subprocess.check_output([*script, tmp_path / "adapter", CHATS]))
    untuned = json.loads(CHATS.with_name("expected.json").read_text())["chat"]
    assert ours["tokens"] == theirs["tokens"]
    assert ours["loss/lm"] == pytest.approx(theirs["loss/lm"], abs=1e-4)
    assert abs(ours["loss/lm"] - untuned["loss/lm"]) > 0.01


@pytest.mark.extended
@needs_granite
def test_lora_tunes_granites_experts_on_chats_and_saves_the_frozen_weights_once(tmp_path, env):
    untrained = {"name": "untrained", "steps": 1, "optimizer": {"lr": 1e-20}}
    optimizer = {"lr": 1e-3, "schedule": "cosine", "warmup_steps": 3}
    tune = {"name": "tune", "steps": 9, "optimizer": optimizer}
    job = recipe("granite-lora", tmp_path, {"stages": [untrained, tune]})
    with Running(job, env=env) as running:
        running.ends_with(0)
    first, *_, last = held_out_losses(job)
    assert last < first - 0.1
    files = {file.stat().st_ino: file.stat().st_size for file in (tmp_path / "run").rglob("*")}
    assert sum(files.values()) < 1.1 * 4 * 1.33e9  # the weights, in float32
