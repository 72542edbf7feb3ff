"""A run's steps depend neither on the day of a resume nor on the version that resumes it."""

import shutil
from datetime import date

import numpy as np
import pytest

import shoal
from shoal.driver import resume
from shoal.driver.preflight import check_job
from shoal.rundir.directory import RunDirectory
from shoal.tracking.history import History
from shoal.tracking.journal import read_journal
from support import examples
from support.chats import CHATML, reply, user, write_chats, write_tokenizer
from support.hub_folders import run_holding
from support.jobs import ROOT, moe_job


def resumed(job):
    directory = RunDirectory(job.run_dir)
    history = History(read_journal(directory.journal))
    return resume.starting_point(check_job(job, anew=False), history, directory).checked


def tokens_of(checked):
    checked.prepare_data()
    return examples.tokens_of(checked.specs[0])


def test_a_run_keeps_the_date_with_which_it_began(tmp_path):
    def job(**data):
        data |= {"train": tmp_path / "chats.jsonl", "tokenizer": tmp_path / "tok", "seq_len": 64}
        return moe_job(tmp_path, data=data, model={"vocab_size": 300})

    write_tokenizer(tmp_path / "tok", "{{ strftime_now('%Y-%m-%d') }}" + CHATML)
    write_chats(tmp_path / "chats.jsonl", [user("q"), reply("a")])
    run_holding(job(chat_date="2020-02-29"), {"weight": np.zeros(1)})
    assert bytes(tokens_of(resumed(job()))[:10]) == b"2020-02-29"
    before = date.today().isoformat()
    assert before <= bytes(tokens_of(check_job(job()))[:10]).decode() <= date.today().isoformat()
    with pytest.raises(shoal.JobError, match=r"data\.train \(its fingerprint\) was"):
        resumed(job(chat_date="2021-01-01"))


def test_a_run_of_release_0_1_and_a_rollback_from_it_get_no_start_token(tmp_path):
    folder = shutil.copytree(ROOT / "tests/stored/format-1-stopped", tmp_path / "copy")

    def job(run_dir, **overrides):
        return shoal.load_job(
            folder / "job.yaml", {"run_dir": run_dir, "trainer": "lm"} | overrides
        )

    checked = resumed(job(folder / "run"))
    stored = tokens_of(checked)
    assert any("documents get no start token" in notice for notice in checked.notices)
    rolled_back = check_job(job(tmp_path / "back", start_from={"run": folder / "run"}))
    assert tokens_of(resume.roll_back(rolled_back).checked) == stored
    assert tokens_of(check_job(job(tmp_path / "new")))[1:] == stored


def test_a_run_of_release_0_1_keeps_its_arithmetic_until_the_job_changes_it(tmp_path):
    folder = shutil.copytree(ROOT / "tests/stored/format-1-stopped", tmp_path / "copy")

    def job(run_dir, overrides=()):
        settings = {"run_dir": run_dir, "trainer": "lm"} | dict(overrides)
        return shoal.load_job(folder / "job.yaml", settings)

    def arithmetic(checked):
        return checked.specs[-1].optimizer.rounding, checked.specs[-1].optimizer.reduce_dtype

    assert arithmetic(resumed(job(folder / "run"))) == ("nearest", "bfloat16")
    changed = job(folder / "run", {"optimizer.rounding": "stochastic"})
    assert arithmetic(resumed(changed)) == ("stochastic", "bfloat16")
    assert arithmetic(check_job(job(tmp_path / "new"))) == ("stochastic", "float32")


def test_a_resume_keeps_the_arithmetic_of_the_launch_before(tmp_path):
    run_holding(moe_job(tmp_path, optimizer={"rounding": "nearest"}), {"weight": np.zeros(1)})
    optimizer = resumed(moe_job(tmp_path)).specs[0].optimizer
    assert (optimizer.rounding, optimizer.reduce_dtype) == ("nearest", "float32")
