import json
import shutil

import jax
import numpy as np
import pytest

import shoal
from shoal.cli.inference import sets_and_overrides
from shoal.cli.output import table
from support.hub_folders import case_job, run_holding
from support.in_process import programs_of, random_model
from support.jobs import CONFORMANCE, ROOT, TINY_LLAMA
from support.processes import shoal_command

CASE = CONFORMANCE / "deepseek-v32"
LLAMA = CONFORMANCE / "llama"
STORED = ROOT / "tests/stored/format-1-stopped"
LENGTH = {"data.seq_len": 16}


@pytest.fixture
def scored(tmp_path):
    """A file of the sequences that PyTorch's logits are for, and each sequence's loss."""
    logits = np.load(CASE / "logits.npy")
    tokens = np.load(CASE / "tokens.npy")[: len(logits)]
    np.save(tmp_path / "scored.npy", tokens)
    losses = -np.take_along_axis(np.asarray(jax.nn.log_softmax(logits)), tokens[:, 1:, None], -1)
    return tmp_path / "scored.npy", losses.mean((1, 2))


def test_each_token_counts_once_in_a_last_batch_that_is_not_full(tmp_path, scored):
    file, losses = scored
    rows = [0, 1, 1, 0, 1, 1, 1]
    np.save(tmp_path / "seven.npy", np.load(file)[rows])
    sets = {"seven": tmp_path / "seven.npy", "both": [tmp_path / "seven.npy", file]}
    seven, both = shoal.evaluate(CASE / "model", sets, LENGTH | {"data.batch_size": 3})["sets"]
    assert (seven["name"], seven["tokens"]) == ("seven", 7 * 16)
    assert seven["loss/lm"] == pytest.approx(losses[rows].mean(), rel=1e-5)
    assert both["tokens"] == (7 + len(losses)) * 16
    assert both["loss/lm"] == pytest.approx(np.mean([*losses[rows], *losses]), rel=1e-5)


@pytest.mark.long
def test_the_dense_loss_is_that_of_the_model_without_its_indexer(scored):
    (sparse,) = shoal.evaluate(CASE / "model", scored[0], LENGTH)["sets"]
    with pytest.warns(UserWarning, match="MODEL = .* skipping the indexer"):
        found = shoal.evaluate(CASE / "model", scored[0], LENGTH | {"model.use_indexer": False})
    (dense,) = found["sets"]
    assert "loss/lm_dense" not in dense
    assert sparse["loss/lm_dense"] == pytest.approx(dense["loss/lm"], rel=1e-6)
    assert sparse["loss/lm"] != pytest.approx(dense["loss/lm"], rel=1e-4)


@pytest.mark.long
def test_the_command_makes_the_devices_for_its_mesh_and_prints_only_json(scored, monkeypatch):
    monkeypatch.delenv("JAX_NUM_CPU_DEVICES")
    mesh = ["mesh.expert=2", "mesh.context=2"]
    done = shoal_command("eval", CASE / "model", scored[0], "data.seq_len=16", *mesh, "--json")
    (found,) = json.loads(done.stdout)["sets"]
    assert [*found] == ["name", "tokens", "loss/lm", "loss/lm_dense"]
    assert found["loss/lm"] == pytest.approx(scored[1].mean(), rel=1e-5)


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:documents get no start token")
def test_a_run_brings_its_own_tokenizer_length_and_rules(tmp_path):
    run = shoal.Run(shutil.copytree(STORED / "run", tmp_path / "run"))
    found = run.evaluate(STORED / "tides.txt")
    explicit = {"data.tokenizer": STORED / "tokenizer", "data.seq_len": 8}
    assert shoal.evaluate(run.run_dir / "checkpoints/5", STORED / "tides.txt", explicit) == found
    (today,) = run.evaluate(STORED / "tides.txt", {"data.tokenization_version": 2})["sets"]
    assert today["tokens"] == found["sets"][0]["tokens"] + 1  # the one after the start token


@pytest.mark.long
def test_a_lora_run_is_its_merged_export_without_its_base(tmp_path):
    base = shutil.copytree(LLAMA / "model", tmp_path / "base")
    job = case_job(tmp_path, "llama", model__pretrained=base, model__lora={"rank": 2, "alpha": 1})
    run = run_holding(job, random_model(programs_of(job)[0]))
    shutil.rmtree(base)
    merged, data = run.export(tmp_path / "merged"), LLAMA / "tokens.npy"
    (wanted,) = shoal.evaluate(merged, data, {"data.seq_len": job.data.seq_len})["sets"]
    assert run.evaluate(data)["sets"][0]["loss/lm"] == pytest.approx(wanted["loss/lm"], rel=1e-5)
    assert run.generate([1, 2], max_tokens=8) == shoal.generate(merged, [1, 2], max_tokens=8)


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:MODEL = ")
def test_a_dense_run_takes_a_window_or_a_fresh_indexer(tmp_path):
    job = shoal.Job(**dict(case_job(tmp_path, "llama")) | {"model": TINY_LLAMA})
    run = run_holding(job, random_model(programs_of(job)[0]))

    def losses(*overrides):
        return run.evaluate(LLAMA / "tokens.npy", overrides)["sets"][0]

    sparse = losses("model.use_indexer=true", "model.indexer_topk=4")
    dense, as_mistral = pytest.approx(sparse["loss/lm_dense"], rel=1e-6), "model.model_type=mistral"
    assert sparse["loss/lm"] != dense
    assert losses(as_mistral, f"model.sliding_window={job.data.seq_len}")["loss/lm"] == dense
    assert losses(as_mistral, "model.sliding_window=4")["loss/lm"] != dense


@pytest.mark.parametrize(
    ("data", "override", "message"),
    [
        ("tokens.npy", "optimizer.lr=1", "optimizer.lr = 1 has no effect on this command"),
        ("tokens.npy", "data.limit=3", "data.limit = 3 has no effect on this command"),
        ("tokens.npy", "data.seqlen=3", "did you mean seq_len"),
        ("tokens.npy", "model.indexer_top=3", "did you mean indexer_topk"),
        ("tokens.npy", "model.pretrained=/other", "give it as MODEL"),
        ("tokens.npy", "mesh.fsdp=64", "set JAX_NUM_CPU_DEVICES=64"),
        ("missing.txt", "seed=0", "DATA = .*missing.txt"),
    ],
)
def test_a_mistake_is_named(data, override, message):
    jax.devices()  # which fixes their number
    with pytest.raises(shoal.JobError, match=message):
        shoal.evaluate(CASE / "model", CASE / data, ["data.seq_len=16", override])


def test_a_model_key_that_has_no_effect_is_refused_by_both_commands():
    for command, given in [(shoal.evaluate, LLAMA / "tokens.npy"), (shoal.generate, [1])]:
        with pytest.raises(shoal.JobError, match="indexer_topk has no effect"):
            command(LLAMA / "model", given, {"model.indexer_topk": 4})


def test_data_sets_are_told_from_overrides(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "year=2024").mkdir()
    arguments = ["a.txt", "seed=1", "code=b/*.py", "mesh.fsdp=2", "year=2024", "two=[a, b]"]
    sets = {"a.txt": "a.txt", "code": "b/*.py", "year=2024": "year=2024", "two": ["a", "b"]}
    assert sets_and_overrides(arguments) == (sets, ["seed=1", "mesh.fsdp=2"])
    with pytest.raises(shoal.JobError, match="'code' twice"):
        sets_and_overrides(["code=a", "code=b"])
    with pytest.raises(shoal.JobError, match=r"did you mean data\.seq_len=64"):
        sets_and_overrides(["a.txt", "seq_len=64"])


def test_the_table_aligns_its_figures():
    sets = [{"name": "prose", "tokens": 1234567, "loss/lm": 2.5}]
    assert table(sets) == "name      tokens  loss/lm\nprose  1,234,567   2.5000"
