import json
import shutil
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
import tokenizers

import shoal
from shoal_trainers.lm.config import LmConfig
from shoal_trainers.lm.hf import export
from support.conformance import in_tiers
from support.hub_folders import (
    CASES,
    assert_bit_identical,
    case_job,
    logits_of,
    read_by_transformers,
    run_holding,
    store,
    tensors_in,
)
from support.in_process import programs_of, random_model
from support.jobs import CONFORMANCE, ROOT, moe_job, toy_job
from support.processes import shoal_command, snapshot

TEXT = "naïve 魚\n"


def imported(job):
    return run_holding(job, programs_of(job)[0].initial_model())


@pytest.fixture
def run(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT * 20, encoding="utf-8")
    job = moe_job(tmp_path, data={"train": tmp_path / "text.txt"})
    return run_holding(job, *(random_model(programs_of(job)[0], seed) for seed in range(2)))


@pytest.mark.parametrize("case", in_tiers(CASES))
def test_import_then_export_is_bit_identical_and_means_the_same(tmp_path, case):
    job = case_job(tmp_path, case)
    out = imported(job).export(tmp_path / "out")
    assert_bit_identical(tensors_in(out), tensors_in(CONFORMANCE / case / "model"))
    before, after = (
        LmConfig(model={"pretrained": str(folder)}, objective={}).model
        for folder in (job.model["pretrained"], out)
    )
    restated = {"pretrained", "mlp_layer_types", "first_k_dense_replace", "head_dim"}
    assert after.stacks == before.stacks
    assert after.model_dump(exclude=restated) == before.model_dump(exclude=restated)


@pytest.mark.parametrize(("stored", "dtype"), [("bfloat16", None), ("float32", "bfloat16")])
def test_bfloat16_comes_back_bit_identical_in_shards(tmp_path, monkeypatch, stored, dtype):
    monkeypatch.setattr(export, "SHARD_BYTES", 50_000)
    folder = shutil.copytree(CONFORMANCE / "kimi-k2/model", tmp_path / "model")
    tensors = tensors_in(folder)
    tensors |= {n: t.astype(ml_dtypes.bfloat16) for n, t in tensors.items() if "_bias" not in n}
    store(folder, tensors)
    run = imported(
        case_job(tmp_path, "kimi-k2", model={"pretrained": folder, "param_dtype": stored})
    )
    shutil.rmtree(folder)  # the run needs it no more
    out = run.export(tmp_path / "out", dtype)

    assert_bit_identical(tensors_in(out), tensors)
    index = json.loads((out / "model.safetensors.index.json").read_text())
    assert index["weight_map"].keys() == tensors.keys()
    assert index["metadata"]["total_size"] == sum(tensor.nbytes for tensor in tensors.values())
    assert {*index["weight_map"].values()} == {file.name for file in out.glob("*.safetensors")}
    assert len({*index["weight_map"].values()}) == 5


def test_the_byte_tokenizer_is_exported_as_one_that_gives_the_same_ids(tmp_path, run):
    out = run.export(tmp_path / "out")
    tokenizer = tokenizers.Tokenizer.from_file(str(out / "tokenizer.json"))
    assert tokenizer.encode(TEXT + "<|endoftext|>").ids == [*TEXT.encode(), 256]
    assert tokenizer.decode(list(TEXT.encode())) == TEXT
    assert json.loads((out / "config.json").read_text())["eos_token_id"] == 256


def test_the_pretrained_tokenizer_goes_from_run_to_run_and_into_exports(tmp_path, run):
    folder = run.export(tmp_path / "hub")
    (folder / "chat_template.jinja").write_text("{{ messages }}")
    wanted = {
        f.name: f.read_bytes() for f in folder.iterdir() if f.name.startswith(("tok", "chat"))
    }
    second = imported(moe_job(tmp_path / "second", model={"pretrained": folder}))
    shutil.rmtree(folder)
    third = imported(moe_job(tmp_path / "third", model={"pretrained": second.run_dir}))
    out = third.export(tmp_path / "out")
    assert len(wanted) == 3
    assert {name: (out / name).read_bytes() for name in wanted} == wanted


@pytest.mark.long
def test_a_damaged_checkpoint_is_never_exported(tmp_path, run):
    def damage(step):
        files = (run.run_dir / f"checkpoints/{step}").glob("model/ocdbt*/d/*")
        largest = max(files, key=lambda file: file.stat().st_size)
        largest.write_bytes(largest.read_bytes()[::-1])

    older = tensors_in(shoal.Run(run.run_dir / "checkpoints/1").export(tmp_path / "older"))
    damage(2)
    done = shoal_command("export", run.run_dir, tmp_path / "out")
    assert "skipping the damaged checkpoint 2" in done.stderr
    assert "Exported step 1" in done.stdout
    assert_bit_identical(tensors_in(tmp_path / "out"), older)
    damage(1)
    with pytest.raises(shoal.RunFailed, match="no sound checkpoint"):
        run.export(tmp_path / "none")
    assert not (tmp_path / "none").exists()


def test_bad_input_changes_nothing(tmp_path, run):
    toy = toy_job(tmp_path / "toy")
    interleaved = {"use_indexer": False, "mlp_layer_types": ["sparse", "dense"]}
    odd = moe_job(tmp_path / "odd", model=interleaved)
    huge = {
        path: 1e6 * array for path, array in random_model(programs_of(moe_job(tmp_path))[0]).items()
    }
    (tmp_path / "empty").mkdir()
    (tmp_path / "link").symlink_to("empty")
    refusals = {
        "beyond its range": (
            run_holding(moe_job(tmp_path / "huge"), huge),
            tmp_path / "link",
            "float16",
        ),
        "already there": (run, tmp_path),
        "is no empty folder": (run, tmp_path / "text.txt"),
        "cannot make this folder": (run, tmp_path / "text.txt/out"),
        "should be one of float32": (run, tmp_path / "out", "int8"),
        "holds no Shoal run": (shoal.Run(tmp_path), tmp_path / "out"),
        "no checkpoint yet": (run_holding(moe_job(tmp_path / "new")), tmp_path / "out"),
        "has no export method": (run_holding(toy, {"w": np.ones(1)}), tmp_path / "out"),
        "dense layer follows": (
            run_holding(odd, random_model(programs_of(odd)[0])),
            tmp_path / "out",
        ),
    }
    before = snapshot(tmp_path)
    for message, arguments in refusals.items():
        with pytest.raises(shoal.JobError, match=message):
            shoal.Run.export(*arguments)
    assert snapshot(tmp_path) == before
    assert not (tmp_path / "out").exists()


@pytest.mark.long
def test_exporting_needs_neither_ray_nor_torch_nor_a_device(tmp_path):
    program = (
        "import sys, shoal; sys.modules['ray'] = sys.modules['torch'] = None;"
        "shoal.Run(sys.argv[1]).export(sys.argv[2]);"
        "from jax._src import xla_bridge; print(xla_bridge.backends_are_initialized())"
    )
    command = [sys.executable, "-c", program, ROOT / "tests/stored/format-1/run", tmp_path / "out"]
    assert subprocess.check_output(command) == b"False\n"
    assert tensors_in(tmp_path / "out")["lm_head.weight"].shape == (32, 8)


@pytest.mark.extended
def test_an_added_indexer_comes_back_from_an_export_that_transformers_loads_as_dense(tmp_path):
    cases = ["llama", "olmoe", "deepseek-v3-options"]
    folders = []
    for case in cases:
        added = {"use_indexer": True, "indexer_head_dim": 12, "indexer_topk": 5}
        job = case_job(tmp_path / case, case, model=added)
        [programs] = programs_of(job)
        model = random_model(programs)
        folders.append(out := run_holding(job, model).export(tmp_path / case / "out"))
        np.save(out / "tokens.npy", programs.stage.examples("train", np.arange(2))["inputs"])
        np.save(out / "ours.npy", logits_of(programs, model))  # the case's stage is dense

        [again] = programs_of(case_job(tmp_path / "again", case, model={"pretrained": out}))
        assert again.stage.config.indexer == programs.stage.config.indexer
        assert_bit_identical(again.initial_model(), model)
    for folder, report in zip(folders, read_by_transformers(folders), strict=True):
        unexpected = report["loading"].pop("unexpected_keys")
        assert all(".indexer." in name for name in unexpected)
        assert not any(report["loading"].values())
        np.testing.assert_allclose(report["logits"], np.load(folder / "ours.npy"), atol=1e-4)


@pytest.mark.extended
def test_transformers_loads_every_familys_export_and_gives_our_logits(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT * 20, encoding="utf-8")
    indexer = {
        "use_indexer": True,
        "indexer_head_dim": 8,
        "indexer_topk": 5,
        "model_type": "kimi_k2",
    }
    from_scratch = {
        "n_shared_experts": 0,
        "indexer_n_heads": 32,
        "rope_parameters": {"rope_type": "yarn", "original_max_position_embeddings": 8},
    }
    jobs = [
        case_job(tmp_path / case, case) for case in CASES if not case.startswith("deepseek-v32-")
    ]
    jobs.append(
        case_job(
            tmp_path / "indexed",
            "kimi-k2",
            model=indexer,
            stages=[{"name": "s", "steps": 1, "optimizer": {"lr": 0}}],
        )
    )
    jobs.append(
        moe_job(tmp_path / "text", model=from_scratch, data={"train": tmp_path / "text.txt"})
    )
    folders = []
    for job in jobs:
        programs = programs_of(job)[-1]
        model = random_model(programs)
        folders.append(out := run_holding(job, model).export(f"{job.run_dir}-export"))
        np.save(out / "tokens.npy", programs.stage.examples("train", np.arange(2))["inputs"])
        np.save(out / "ours.npy", logits_of(programs, model))

    reports = read_by_transformers(folders, TEXT)
    for folder, report in zip(folders, reports, strict=True):
        assert not any(report["loading"].values()), folder
        np.testing.assert_allclose(
            report["logits"], np.load(folder / "ours.npy"), atol=1e-4, err_msg=str(folder)
        )
    assert reports[-1]["ids"] == [*TEXT.encode(), 256]
