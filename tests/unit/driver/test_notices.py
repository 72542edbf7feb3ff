"""A setting that has no effect gets a notice, and a job that did not ask for it gets none."""

import numpy as np
import pytest

import shoal
from shoal.driver.notices import advise
from shoal.driver.preflight import check_job
from support.clicks import clicks_job
from support.jobs import ROOT, toy_job
from support.published import shipped_job

TEXT_TRAINER = "support.trainers:Digesting"
ONE_ID = {
    "tables": [{"name": "users", "rows": 30}],
    "features": [{"column": "user", "table": "users"}],
}
SHIPPED = [
    *sorted(ROOT.glob("configs/*.yaml")),
    *sorted(ROOT.glob("configs/kimi-k2/*.yaml")),
    ROOT / "examples/spirals.yaml",
    ROOT / "platform/shoal/cli/starter.yaml",
]


def idle_keys(job):
    notices = [notice for notice in check_job(job).notices if "values are missing" not in notice]
    return [notice.partition(" has no effect ")[0] for notice in notices]


def stages(*changes):
    return [{"name": f"stage-{n}", "steps": 4} | own for n, own in enumerate(changes)]


@pytest.mark.parametrize(
    ("key", "setting", "makes_it_act"),
    [
        ("optimizer.decay_fraction", 0.5, {"optimizer.schedule": "wsd"}),
        ("optimizer.decay_steps", 20, {"optimizer.schedule": "cosine"}),
        ("optimizer.reset", True, {"stages": stages({}, {})}),
        ("data.eval_every_steps", 5, {"data.eval": 0.1}),
        ("data.eval_batches", 2, {"data.eval": 0.1}),
        ("mesh.across_slices", "fsdp", {"cluster.slices": {"min": 1, "max": 2}}),
        ("mesh.expert_axes", ["expert", "fsdp"], {"cluster.devices_per_host": 2}),
        ("cluster.notice_s", 120, {"cluster.slices": {"min": 1, "max": 2}}),
    ],
)
def test_a_key_gets_a_notice_until_it_acts(tmp_path, key, setting, makes_it_act):
    def job(overrides):
        blocks = {}
        for dotted, value in overrides.items():
            block, _, name = dotted.partition(".")
            blocks[block] = blocks.get(block, {}) | {name: value} if name else value
        return toy_job(tmp_path, **blocks)

    assert idle_keys(job({key: setting})) == [key]
    assert idle_keys(job({key: setting} | makes_it_act)) == []


def test_keys_that_other_keys_cancel_get_a_notice(tmp_path):
    job = toy_job(
        tmp_path,
        optimizer={"schedule": "cosine", "final_lr_fraction": 1},
        memory={"mode": "maximum", "remat": "none"}
        | {"offload_activations": False, "offload_optimizer": False},
        cluster={"device_tflops": 100},
    )
    assert idle_keys(job) == ["optimizer.schedule", "memory.mode", "cluster.device_tflops"]


def test_a_top_level_value_needs_only_one_stage_that_uses_it(tmp_path):
    wsd, own = {"optimizer": {"schedule": "wsd"}}, {"optimizer": {"decay_fraction": 0.3}}
    job = toy_job(tmp_path, optimizer={"decay_fraction": 0.5}, stages=stages({}, wsd, own))
    assert check_job(job).notices == [
        "stages.2.optimizer.decay_fraction has no effect unless the schedule is wsd"
    ]


def test_turning_evaluation_off_is_no_mistake(tmp_path):
    assert idle_keys(toy_job(tmp_path, data={"eval": None, "eval_batches": 2})) == []


def test_a_submitted_job_with_every_default_filled_in_gets_no_notice(tmp_path):
    job = toy_job(tmp_path, stages=stages({}, {}))
    assert idle_keys(shoal.Job.model_validate_json(job.model_dump_json())) == []


@pytest.mark.parametrize(
    ("train", "evaluate", "idle"),
    [
        ("text.txt", None, ["data.column", "data.token_dtype"]),
        ("records.jsonl", None, ["data.token_dtype"]),
        ("ids.bin", None, ["data.column"]),
        ("ids.bin", "records.jsonl", []),
        ("sample:random-tokens", None, ["data.column", "data.token_dtype"]),
        ([{"path": "ids.bin", "weight": 3}], "records.jsonl", ["data.train.0.weight"]),
        ([{"path": "ids.bin", "weight": 3}, {"path": "records.jsonl"}], None, []),
    ],
)
def test_keys_for_a_file_format_need_such_files(tmp_path, monkeypatch, train, evaluate, idle):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text.txt").write_text("some text")
    (tmp_path / "records.jsonl").write_text('{"body": "some text"}\n')
    np.arange(9, dtype=np.uint16).tofile(tmp_path / "ids.bin")
    data = {"train": train, "eval": evaluate, "column": "body", "token_dtype": "uint16"}
    assert idle_keys(toy_job(tmp_path, trainer=TEXT_TRAINER, data=data)) == idle


def test_a_trainer_that_reads_its_own_data_may_use_any_data_key(tmp_path):
    assert idle_keys(toy_job(tmp_path, data={"column": "body", "token_dtype": "int32"})) == []


@pytest.mark.parametrize(
    ("changes", "idle"),
    [
        ({}, []),
        ({"mesh": {"use_ring_of_experts": True}}, ["mesh.use_ring_of_experts"]),
        (
            {"mesh": {"expert_axes": ["fsdp"]}, "cluster": {"devices_per_host": 2}},
            ["mesh.expert_axes"],
        ),
        ({"model": {"activation": "none"}}, ["model.activation"]),
        ({"model": ONE_ID | {"separator": ";"}}, ["model.separator"]),
        (
            {"model": ONE_ID | {"features": [ONE_ID["features"][0] | {"combiner": "sum"}]}},
            ["model.features.0.combiner"],
        ),
        (
            {"trainable_parameters_mask": "dense", "objective": {"table_lr": 1}}
            | {"model": {"table_optimizer": "sgd"}},
            ["objective.table_lr", "model.table_optimizer"],
        ),
        (
            {"trainable_parameters_mask": "tables"},
            ["optimizer.weight_decay", "optimizer.clip_norm"],
        ),
    ],
    ids=str,
)
def test_the_embedding_trainer_names_its_idle_keys(tmp_path, changes, idle):
    assert idle_keys(clicks_job(tmp_path, **changes)) == idle


@pytest.mark.parametrize("path", [*map(shipped_job, SHIPPED)])
def test_the_shipped_jobs_get_no_notice_that_they_could_avoid(path):
    checked = check_job(shoal.load_job(path), with_weights=False, with_data=False)
    assert [*checked.notices, *advise(checked.specs, 0)] == []
