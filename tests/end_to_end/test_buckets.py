"""Runs and data on a real S3-compatible server."""

import gzip
import json
import os
import signal
import socket
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import shoal
from shoal.checkpoint.reader import StoredRun
from shoal.pretrained.pins import local_path
from shoal.rundir import lease, requests
from shoal.rundir.directory import RunDirectory
from shoal.storage import json_files, paths
from support.hub_folders import assert_bit_identical, case_job, tensors_in
from support.in_process import programs_of
from support.jobs import CONFORMANCE, moe_job, save, toy_job
from support.object_store import ObjectStore
from support.processes import (
    NO_TRACKING,
    PATIENCE_S,
    Running,
    metrics_of,
    shoal_command,
    snapshot,
    until,
)
from support.trainers import digest

LINES = "".join(f'{{"text": "the square of {n} is {n * n}"}}\n' for n in range(500))
pytestmark = pytest.mark.extended


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    with ObjectStore(tmp_path_factory.mktemp("store")) as started:  # noqa: SIM117
        with mock.patch.dict(os.environ, started.variables):
            yield started


def small_job(folder, run_dir, train, steps):
    return toy_job(
        folder,
        trainer="support.trainers:Summing",
        run_dir=run_dir,
        data={"train": train, "seq_len": 8},
        stages=[{"name": "only", "steps": steps}],
        cluster={"slices": 2},
        mesh={"across_slices": "fsdp"},
        checkpoint={"every_steps": 10, "keep": 2},
    )


@pytest.mark.promise(9)
def test_two_hosts_survive_a_kill_and_an_outage_and_resume_from_elsewhere(tmp_path, store, mlflow):
    paths.as_path("s3://bucket/data/é/a.jsonl.gz").write_bytes(gzip.compress(LINES.encode()))
    job = small_job(tmp_path, "s3://bucket/runs/a", "s3://bucket/data/**/*.gz", 10**6)

    def machine(name):
        (home := tmp_path / name).mkdir()
        variables = os.environ | {"SHOAL_CACHE": str(home), "MLFLOW_TRACKING_URI": mlflow}
        return {"folder": home, "env": variables}

    with Running(job, **machine("first")) as running:
        status = running.until(lambda now: now["committed_step"] >= 10)
        os.kill(status["hosts"][1]["pid"], signal.SIGKILL)
        before = running.until(lambda now: any(i["over"] for i in now["incidents"]))
        store.kill()
        with socket.create_server(("127.0.0.1", store.port), reuse_port=True) as dead:
            for _ in range(20):  # the run asks again and again, and gets no answer
                dead.accept()[0].close()
        store.start()
        running.until(lambda now: now["committed_step"] > before["step"] + 10)
        shoal_command("stop", job.run_dir)
        last = running.ends_with(75)["committed_step"] + 3

    job = small_job(tmp_path, job.run_dir, "s3://bucket/data", last)
    with Running(job, **machine("second")) as running:
        assert len(running.ends_with(0)["checkpoints"]) == 2
    (tmp_path / "local.jsonl").write_text(LINES)
    [local] = programs_of(small_job(tmp_path, tmp_path / "run", tmp_path / "local.jsonl", last))
    batches = (
        local.stage.examples("train", local.spec.example_indices(n + 1)) for n in range(last)
    )
    sums = np.cumsum([digest(batch) % 100 for batch in batches]).tolist()
    assert [row["loss"] for row in metrics_of(job)] == sums
    model = StoredRun.at("run_dir", paths.as_path(job.run_dir)).model().arrays()
    assert (model["weight"].read() == sums[-1]).all()

    stored = paths.files_under(paths.as_path(job.run_dir))
    assert any(name.startswith("logs/") for name in stored)
    assert len({name.split("/")[1] for name in stored if name.startswith("checkpoints/")}) == 2
    for file in (*stored.values(), *paths.files_under(tmp_path).values()):
        assert store.secret.encode() not in file.read_bytes()


def test_weights_from_a_bucket_are_needed_once_and_frozen_ones_saved_once(tmp_path, store):
    source, model = paths.as_path("s3://bucket/models/tiny"), CONFORMANCE / "granitemoe/model"
    paths.copy_tree(model, source)

    def launch(steps, machine):
        stage = {"name": "norms", "steps": steps, "trainable_parameters_mask": ["layernorm"]}
        settings = {"stages": [stage | {"optimizer": {"lr": 0.01}}], "mesh__across_slices": "fsdp"}
        settings |= {"run_dir": "s3://bucket/runs/tuned", "model__pretrained": str(source)}
        job = case_job(tmp_path, "granitemoe", cluster__slices=2, **settings)
        (home := tmp_path / machine).mkdir()
        return Running(job, folder=home, env=os.environ | NO_TRACKING | {"SHOAL_CACHE": str(home)})

    with launch(1, "first") as running:
        running.until(lambda now: now["hosts"])
        paths.remove_tree(source)
        running.ends_with(0)
    with launch(2, "second") as running:
        running.ends_with(0)
    run, root = running.run, paths.as_path("s3://bucket/runs/tuned")
    expected = json.loads((CONFORMANCE / "granitemoe/expected.json").read_text())["steps"]
    assert run.metrics()[0]["loss/lm"] == pytest.approx(expected[0]["loss/lm"], rel=1e-4)
    assert len(paths.entries(root / "frozen")) == 1
    assert not (root / "cache/weights").exists()
    exported, published = tensors_in(run.export(tmp_path / "out")), tensors_in(model)
    frozen = [name for name in published if "layernorm" not in name]
    assert_bit_identical(*({name: of[name] for name in frozen} for of in (exported, published)))


def test_a_ray_job_waits_for_its_bucket_but_not_for_other_credentials(tmp_path, store):
    job = toy_job(tmp_path, run_dir="s3://bucket/runs/late")
    settings = {"command": "run-on-kuberay", "folder": tmp_path}
    with Running(job, env=os.environ | {"AWS_SECRET_ACCESS_KEY": "wrong"}, **settings) as refused:
        assert refused.process.wait(PATIENCE_S) == 2
        assert "the credentials" in refused.output
    store.kill()
    with Running(job, env=os.environ | NO_TRACKING, **settings) as running:
        try:
            until(lambda: "Waiting for the bucket" in running.output)
        finally:
            store.start()
        assert running.ends_with(0)["state"] == "finished"


def test_a_machines_copy_of_a_folder_follows_the_bucket(store, monkeypatch, capsys):
    def fetched():
        return snapshot(local_path("model.pretrained", str(folder), ["*.json"])).values()

    monkeypatch.setattr("shoal.storage.transfers._RANGE_BYTES", 4)
    folder = paths.as_path("s3://bucket/models/small")
    for name in ("a.json", "b.json", "unused.bin"):
        (folder / name).write_bytes(name.encode())
    assert sorted(fetched()) == sorted(fetched()) == [b"a.json", b"b.json"]
    assert capsys.readouterr().err == f"Downloading {folder}: 2 files, 12 Bytes\n"
    (folder / "a.json").write_bytes(b"a longer text")
    (folder / "b.json").unlink()
    assert [*fetched()] == [b"a longer text"]


def test_one_launch_takes_a_lease_and_an_old_run_moves_aside(store):
    (directory := RunDirectory("s3://bucket/runs/b/")).create()
    with lease.hold(directory.lease, 1), pytest.raises(shoal.JobError, match="live coordinator"):
        lease.hold(directory.lease, 1).__enter__()
    with lease.hold(directory.lease, 2):
        aside = directory.move_aside()
    assert [*paths.files_under(aside)] == ["lease/000001.json", "shoal-run.json"]
    assert len(paths.files_under(directory.root)) == 3  # the stamp and both leases


def test_a_buckets_own_clock_tells_a_leases_age_and_requests_arrive(store, monkeypatch):
    directory, now = RunDirectory("s3://bucket/runs/clock"), time.time
    json_files.write(directory.lease / "000001.json", {"machine": ["far", ""], "pid": 1, "born": 0})
    monkeypatch.setattr(time, "time", lambda: now() + 300)
    assert lease.is_held(directory.lease, 1)
    requests.send(directory.requests, 1, {"stop": True})
    assert requests.receive(directory.requests, 1) == [{"stop": True}]
    assert [*paths.files_under(directory.root)] == ["lease/000001.json"]


@pytest.mark.parametrize(
    ("override", "variables", "message"),
    [
        ("run_dir=s3://no-such/run", {}, "check the bucket"),
        ("run_dir=s3://bucket/run", {"AWS_SECRET_ACCESS_KEY": "wrong"}, "the credentials"),
        ("model.pretrained=s3://bucket/nothing", {}, "no such file or folder"),
        ("model.pretrained=s3://bucket/m", {"AWS_SECRET_ACCESS_KEY": "wrong"}, "the credentials"),
        ("data.train=s3://bucket/nothing*", {}, "no such file"),
    ],
)
def test_mistakes_are_caught_at_once(tmp_path, store, override, variables, message):
    job = save(moe_job(tmp_path))
    done = shoal_command("run", job, override, env=os.environ | variables, check=False)
    assert (done.returncode, message in done.stderr) == (2, True), done.stderr
    assert not Path(tmp_path, "run").exists()
