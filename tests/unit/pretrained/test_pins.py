"""A run's own copies. `end_to_end/test_pinned_sources.py` has them in real launches."""

import shutil

import pytest

import shoal
from shoal.driver.preflight import check_job
from shoal.pretrained.pins import Pins, repository
from shoal.rundir.directory import RunDirectory
from support.hub_folders import (
    assert_bit_identical,
    case_job,
    edit_config,
    run_holding,
    store,
    tensors_in,
)
from support.in_process import programs_of, random_model
from support.jobs import CONFORMANCE, ROOT
from support.stand_in_hub import REPOSITORY

TENSORS = tensors_in(CONFORMANCE / "llama/model")


def job_of(tmp_path, pretrained, **more):
    data = {"train": ROOT / "tests/stored/format-1-stopped/tides.txt"} | more.pop("data", {})
    return case_job(tmp_path, "llama", model__pretrained=pretrained, data=data, **more)


def launch(job, anew=True, *other_runs):
    """Returns all that a resume compares or exports, and the notices."""
    run = RunDirectory(job.run_dir)
    with Pins(run, *other_runs, recheck=True) as pins:
        checked = check_job(job, anew=anew)
        pins.store(run, with_weights=anew)
    sources = [spec.fingerprints for spec in checked.specs]
    return (checked.model, checked.weights, sources, checked.companions), pins.notices()


def loaded_by_worker(job):
    with Pins(RunDirectory(job.run_dir)):
        tensors = repository("model.pretrained", job.model["pretrained"]).tensors(download=True)
    return {name: tensor.read() for name, tensor in tensors.items()}


def test_a_hub_id_stays_at_its_first_commit_and_is_never_asked_again(tmp_path, hub, folder):
    commit, job = hub.push(folder), job_of(tmp_path, REPOSITORY)
    first, notices = launch(job)
    assert notices == [
        f"model.pretrained = 'owner/tiny' is pinned to owner/tiny@{commit} for this run"
    ]

    edit_config(folder, rms_norm_eps=0.5)
    hub.push(folder)
    hub.requests.clear()
    shutil.rmtree(tmp_path / "hub-cache")
    assert launch(job) == launch(job, anew=False) == (first, [])
    assert_bit_identical(loaded_by_worker(job), TENSORS)
    rolled_back = job_of(tmp_path / "other", REPOSITORY)
    assert launch(rolled_back, False, RunDirectory(job.run_dir)) == (first, [])
    assert launch(rolled_back, anew=False) == (first, [])
    assert hub.requests == []

    shutil.rmtree(tmp_path / "run/cache")
    next((tmp_path / "run/pins").rglob("tokenizer.json")).write_text("{}")
    again, [notice] = launch(job)
    assert (again, notice.endswith(f"so owner/tiny@{commit} is read again")) == (first, True)
    assert launch(job) == (first, [])


@pytest.mark.parametrize("tokenizer", [None, "model", "model/tokenizer.json", REPOSITORY])
def test_a_run_outlives_its_folder_and_its_tokenizer(tmp_path, hub, folder, tokenizer):
    hub.push(folder)
    name = tmp_path / tokenizer if tokenizer and tokenizer != REPOSITORY else tokenizer
    job = job_of(tmp_path, folder, data={"tokenizer": name})
    first, _ = launch(job)
    shutil.rmtree(folder)
    shutil.rmtree(tmp_path / "hub-cache", ignore_errors=True)
    hub.is_down = True
    again, notices = launch(job, anew=False)
    assert again == first
    assert notices[0].endswith("cannot be read, so the run uses its own copy")
    assert_bit_identical(loaded_by_worker(job), TENSORS)


def test_a_folder_that_is_still_there_is_read_again(tmp_path, folder):
    job = job_of(tmp_path, folder)
    first, _ = launch(job)
    store(folder, changed := {name: tensor + 1 for name, tensor in TENSORS.items()})
    edit_config(folder, rms_norm_eps=0.5)
    (model, fingerprint, *_), notices = launch(job)
    assert (model["rms_norm_eps"], fingerprint != first[1], notices) == (0.5, True, [])
    assert_bit_identical(loaded_by_worker(job), changed)


def test_a_run_outlives_the_run_that_it_began_from(tmp_path, folder):
    parent = job_of(tmp_path / "parent", folder)
    run_dir = run_holding(parent, random_model(programs_of(parent)[0])).run_dir
    job = job_of(tmp_path, run_dir / "checkpoints/1")
    first, _ = launch(job)
    shutil.rmtree(run_dir)
    assert launch(job, anew=False)[0] == first
    with pytest.raises(shoal.JobError, match="no such file or folder"):
        launch(job)  # before its first checkpoint it does need the other run's
